#define _GNU_SOURCE
#include "kernel.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define SPINS 500               /* About 10 us. */
#define YIELD_NS 1000000        /* Then sleep: a wake-up costs a tenth of this. */
#define POLL_NS 20000000        /* Between calls of `interrupted`. */
#define LONG_COPY (64 << 10)
#define SMALL_REDUCE (16 << 10) /* Up to here, a second step costs more than it saves. */
#define BLOCK 4096              /* Of partial results, which stay in the first-level cache. */

/* A slot holds one cell for all peers, or one for each rank. A short message shares its cache
 * line with the sequence number, so that one miss fetches both. */
typedef struct {
    _Atomic uint32_t sequence;
    bool same_for_all;
    bool more; /* Its rank has data left for a further step. */
    _Alignas(8) char cells[];
} Slot;

typedef struct {
    uint64_t total; /* The length of the whole buffer, of which this step carries a chunk. */
    char data[];
} Cell;

static size_t min(size_t a, size_t b) { return a < b ? a : b; }

static Slot *slot_of(const Group *group, int rank) {
    return (Slot *)group->slots[2 * rank + (group->sequence & 1)];
}

/* How many peers sleep on a slot. It lies behind the last cell, in a line that they seldom read. */
static _Atomic uint32_t *sleepers_of(const Group *group, Slot *slot) {
    return (_Atomic uint32_t *)((char *)slot + group->slot_size) - 1;
}

static size_t cell_stride(const Group *group) {
    return group->slot_size / group->size / CACHE_LINE * CACHE_LINE;
}

static size_t chunk_size(const Group *group, bool same_for_all) {
    return (same_for_all ? group->slot_size : cell_stride(group)) - CACHE_LINE;
}

size_t step_capacity(const Group *group) { return chunk_size(group, true); }

static Cell *cell_of(const Group *group, Slot *slot, int destination) {
    return (Cell *)(slot->cells + (slot->same_for_all ? 0 : destination * cell_stride(group)));
}

static Buffer chunk_of(Buffer buffer, size_t step, size_t chunk) {
    size_t offset = step * chunk;
    if (offset >= buffer.size) return (Buffer){NULL, 0};
    return (Buffer){buffer.data + offset, min(chunk, buffer.size - offset)};
}

/* Waiting */

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static bool has_arrived(const Group *group, Slot *slot) {
    return atomic_load_explicit(&slot->sequence, memory_order_acquire) == group->sequence;
}

/* Both sides write `sleepers`, so either this sees a sleeper or that sees the new number. */
static void wake_sleepers(const Group *group, Slot *slot) {
    if (atomic_fetch_add_explicit(sleepers_of(group, slot), 0, memory_order_acq_rel))
        syscall(SYS_futex, &slot->sequence, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

static Status wait_for(Group *group, Slot *slot) {
    if (has_arrived(group, slot)) return OK;
    group->before_long_work(group);
    for (int64_t began = now_ns(); now_ns() - began < YIELD_NS;) {
        sched_yield();
        if (has_arrived(group, slot)) return OK;
    }
    for (;;) {
        atomic_fetch_add_explicit(sleepers_of(group, slot), 1, memory_order_acq_rel);
        uint32_t seen = atomic_load_explicit(&slot->sequence, memory_order_acquire);
        struct timespec limit = {0, POLL_NS};
        if (seen != group->sequence)
            syscall(SYS_futex, &slot->sequence, FUTEX_WAIT, seen, &limit, NULL, 0);
        atomic_fetch_sub_explicit(sleepers_of(group, slot), 1, memory_order_relaxed);
        /* Arrival comes first, since a peer may finish this step and then fail. */
        if (has_arrived(group, slot)) return OK;
        if (group->interrupted(group)) return INTERRUPTED;
    }
}

static _Atomic int64_t total_wait_ns;

int64_t waited_ns(void) { return atomic_load_explicit(&total_wait_ns, memory_order_relaxed); }

/* Publish this rank's step, and wait for every peer's. */
static Status meet(Group *group, Slot *slot) {
    atomic_store_explicit(&slot->sequence, group->sequence, memory_order_release);
    /* Waking stalls until that store has landed, so the first look at the peers overlaps it. */
    int peer = 0;
    for (int spins = group->oversubscribed ? 1 : SPINS; spins && peer < group->size;) {
        if (peer == group->rank || has_arrived(group, slot_of(group, peer))) peer++;
        else spins--, relax();
    }
    wake_sleepers(group, slot);
    if (peer == group->size) return OK;
    int64_t began = now_ns();
    for (; peer < group->size; peer++)
        if (wait_for(group, slot_of(group, peer)) != OK) return INTERRUPTED;
    atomic_fetch_add_explicit(&total_wait_ns, now_ns() - began, memory_order_relaxed);
    return OK;
}

/* One step */

static Status take_step(Group *group, size_t step) {
    group->sequence++;
    Slot *slot = slot_of(group, group->rank);
    size_t chunk = chunk_size(group, group->same_for_all);
    slot->same_for_all = group->same_for_all;
    slot->more = false;
    for (int peer = 0; peer < group->size; peer++) {
        if (peer == group->rank) continue;
        Buffer send = group->sends[peer], part = chunk_of(send, step, chunk);
        Cell *cell = cell_of(group, slot, peer);
        if (send.size >= LONG_COPY) group->before_long_work(group);
        cell->total = send.size;
        if (part.size) memcpy(cell->data, part.data, part.size);
        slot->more |= send.size > (step + 1) * chunk;
        if (group->same_for_all && send.size) break;
    }
    return meet(group, slot);
}

Buffer incoming(const Group *group, int source) {
    if (source == group->rank) return group->sends[source];
    Cell *cell = cell_of(group, slot_of(group, source), group->rank);
    return (Buffer){cell->data, cell->total};
}

static void copy_chunks(const Group *group, size_t step, bool last) {
    /* This rank's own part goes along with the steps, which have just read it into the cache. */
    Buffer send = group->sends[group->rank], recv = group->recvs[group->rank];
    size_t own = chunk_size(group, group->same_for_all), done = step * own;
    if (recv.size > done && recv.data != send.data)
        memcpy(recv.data + done, send.data + done, min(last ? SIZE_MAX : own, recv.size - done));
    for (int peer = 0; peer < group->size; peer++) {
        if (peer == group->rank) continue;
        size_t chunk = chunk_size(group, slot_of(group, peer)->same_for_all);
        Buffer part = chunk_of(group->recvs[peer], step, chunk);
        if (part.size) memcpy(part.data, incoming(group, peer).data, part.size);
    }
}

static void reduce_chunks(const Group *group, size_t step, const Reducer *reducer) {
    size_t chunk = chunk_size(group, group->same_for_all);
    Buffer out = chunk_of(group->recvs[0], step, chunk);
    const char *own = chunk_of(group->sends[group->rank], step, chunk).data;
    /* `out` may be this rank's operand, so only the last combination writes there. */
    _Alignas(CACHE_LINE) char partial[BLOCK];
    size_t block = group->size == 2 ? chunk : BLOCK;
    for (size_t at = 0; at < out.size; at += block) {
        const char *total = NULL;
        for (int rank = 0; rank < group->size; rank++) {
            const char *operand = (rank == group->rank ? own : incoming(group, rank).data) + at;
            char *result = rank == group->size - 1 ? out.data + at : partial;
            if (total) reducer->combine(result, total, operand, min(block, out.size - at));
            total = total ? result : operand;
        }
    }
}

/* Transfers */

Status begin_transfer(Group *group) { return take_step(group, 0); }

static bool lengths_agree(const Group *group, const Reducer *reducer) {
    for (int rank = 0; rank < group->size; rank++) {
        size_t due = group->recvs[rank].size;
        bool same_for_all = slot_of(group, rank)->same_for_all;
        if (reducer && same_for_all != group->same_for_all) return false;
        /* What a peer offers to all need not be for this rank. */
        if (incoming(group, rank).size != due && (due || !same_for_all)) return false;
    }
    return true;
}

Status finish_transfer(Group *group, const Reducer *reducer) {
    if (!lengths_agree(group, reducer)) return WRONG_LENGTH;
    for (int rank = 0; rank < group->size; rank++)
        if (group->recvs[rank].size >= LONG_COPY) group->before_long_work(group);
    for (size_t step = 0;; step++) {
        bool more = false;
        for (int rank = 0; rank < group->size; rank++) more |= slot_of(group, rank)->more;
        reducer ? reduce_chunks(group, step, reducer) : copy_chunks(group, step, !more);
        if (!more) return OK;
        if (take_step(group, step + 1) != OK) return INTERRUPTED;
    }
}

Status transfer(Group *group, const Reducer *reducer) {
    Status status = begin_transfer(group);
    return status == OK ? finish_transfer(group, reducer) : status;
}

/* Each rank reduces one part of the buffer, and then they gather the parts. */
static Status all_reduce_by_parts(Group *group, Buffer send, Buffer recv, const Reducer *reducer) {
    size_t part = (send.size / group->size / CACHE_LINE + 1) * CACHE_LINE;
    Buffer mine = chunk_of(recv, group->rank, part);
    for (int rank = 0; rank < group->size; rank++) {
        group->sends[rank] = chunk_of(send, rank, part);
        group->recvs[rank] = mine;
    }
    group->same_for_all = false;
    Status status = transfer(group, reducer);
    if (status != OK) return status;
    for (int rank = 0; rank < group->size; rank++) {
        group->sends[rank] = mine;
        group->recvs[rank] = chunk_of(recv, rank, part);
    }
    group->same_for_all = true;
    return transfer(group, NULL);
}

Status all_reduce(Group *group, Buffer send, Buffer recv, const Reducer *reducer) {
    /* Two ranks add as fast as they could divide the work. */
    if (group->size > 2 && send.size > SMALL_REDUCE)
        return all_reduce_by_parts(group, send, recv, reducer);
    for (int rank = 0; rank < group->size; rank++) {
        group->sends[rank] = send;
        group->recvs[rank] = recv;
    }
    group->same_for_all = true;
    return transfer(group, reducer);
}

/* Reductions. Each element depends on no other, which `simd` tells the compiler. The operands may
 * be arrays of char, and a tensor from `torch.frombuffer` may begin at any byte. */

#define COMBINE(name, type, expression)                                             \
    static void name(char *out, const char *left, const char *right, size_t size) { \
        typedef type __attribute__((may_alias, aligned(1))) Element;                \
        _Pragma("omp simd") for (size_t i = 0; i < size / sizeof(type); i++) {      \
            type a = ((const Element *)left)[i], b = ((const Element *)right)[i];   \
            ((Element *)out)[i] = expression;                                       \
        }                                                                           \
    }
#define ARITHMETIC(name, type) COMBINE(sum_##name, type, a + b) COMBINE(product_##name, type, a * b)
#define ORDER(name, type, keeps_b)                             \
    COMBINE(max_##name, type, ((b > a) | (keeps_b)) ? b : a) \
    COMBINE(min_##name, type, ((b < a) | (keeps_b)) ? b : a)

ARITHMETIC(float32, float)
ARITHMETIC(float64, double)
ARITHMETIC(complex64, float _Complex)
ARITHMETIC(complex128, double _Complex)
ARITHMETIC(int64, uint64_t) /* Unsigned, so that it wraps round as torch's does. */
ORDER(float32, float, b != b) /* A NaN wins. */
ORDER(float64, double, b != b)
ORDER(int64, int64_t, false)
ORDER(int32, int32_t, false)
ORDER(int8, int8_t, false)
ORDER(uint8, uint8_t, false)

#define PAIR(first, second, name, itemsize) \
    {#first " " #name, itemsize, first##_##name}, {#second " " #name, itemsize, second##_##name}

const Reducer reducers[] = {
    PAIR(sum, product, float32, 4),   PAIR(sum, product, float64, 8),
    PAIR(sum, product, complex64, 8), PAIR(sum, product, complex128, 16),
    PAIR(sum, product, int64, 8),     PAIR(max, min, float32, 4),
    PAIR(max, min, float64, 8),       PAIR(max, min, int64, 8),
    PAIR(max, min, int32, 4),         PAIR(max, min, int8, 1),
    PAIR(max, min, uint8, 1),
};
const size_t reducer_count = sizeof reducers / sizeof *reducers;
