/* Collectives among the ranks of one host, through shared memory. Knows no Python and no torch.
 *
 * Ranks move in steps. In each, a rank fills one of its two slots, publishes the step's sequence
 * number there, and waits for every peer's. No rank can be two steps ahead of another, so none
 * overwrites a slot that is still being read.
 */
#ifndef RUNTIME_MANAGER_KERNEL_H
#define RUNTIME_MANAGER_KERNEL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define CACHE_LINE 64

typedef struct {
    char *data;
    size_t size;
} Buffer;

/* `combine` sets out = a op b over `size` bytes. `out` may be exactly `a` or `b`. */
typedef struct {
    const char *name;
    size_t itemsize;
    void (*combine)(char *out, const char *a, const char *b, size_t size);
} Reducer;

extern const Reducer reducers[];
extern const size_t reducer_count;

typedef enum { OK, INTERRUPTED, WRONG_LENGTH } Status;

typedef struct Group {
    int rank, size;
    char **slots;     /* Two for each rank, zeroed at first and aligned to a cache line. */
    size_t slot_size; /* A multiple of the cache line, and at least two lines for each rank. */
    bool oversubscribed;
    void (*before_long_work)(struct Group *); /* Called before a long wait or copy. */
    bool (*interrupted)(struct Group *);      /* Polled during a long wait. */
    uint32_t sequence;
    /* The transfer in progress: a buffer for each destination, and one for each source. */
    Buffer *sends, *recvs;
    bool same_for_all; /* All sends to peers that are not empty are one buffer. */
} Group;

/* Take the first step of a transfer. Only `sends` and `same_for_all` need to be set. */
Status begin_transfer(Group *group);

/* After `begin_transfer`: the whole length of what `source` sends here, and the first bytes. */
Buffer incoming(const Group *group, int source);

/* How many bytes one step carries, if they are the same for all. */
size_t step_capacity(const Group *group);

/* Fill `recvs`. With a reducer they are all one buffer, which gets the reduction in rank order. */
Status finish_transfer(Group *group, const Reducer *reducer);

/* Both of the above. */
Status transfer(Group *group, const Reducer *reducer);

/* `send` and `recv` have one length, and are the same memory or do not overlap. */
Status all_reduce(Group *group, Buffer send, Buffer recv, const Reducer *reducer);

/* How long this process has waited for peers, in the waits that outlasted a spin and have ended. */
int64_t waited_ns(void);

#endif
