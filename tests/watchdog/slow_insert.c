/* Preloaded, this holds a thread just after it links a node into a std::map, as a scheduler may. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdbool.h>
#include <unistd.h>

#define INSERT "_ZSt29_Rb_tree_insert_and_rebalancebPSt18_Rb_tree_node_baseS0_RS_"

typedef void Insert(bool left, void *node, void *parent, void *header);

static _Thread_local unsigned delay, held;

/* Sets the calling thread's delay, and returns how often it has been held. */
unsigned hold(unsigned microseconds) {
    delay = microseconds;
    return held;
}

Insert slow_insert __asm__(INSERT);

void slow_insert(bool left, void *node, void *parent, void *header) {
    static Insert *insert;
    if (!insert) {
        insert = (Insert *)dlsym(RTLD_NEXT, INSERT);
    }
    insert(left, node, parent, header);
    if (delay) {
        held++;
        usleep(delay);
    }
}
