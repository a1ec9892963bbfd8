#define _GNU_SOURCE
#include "kernel.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#define SPINS 500               /* About 10 us. */
#define YIELD_NS 1000000        /* Then sleep: a wake-up costs a tenth of this. */
#define POLL_NS 20000000        /* Between calls of `interrupted`. */
#define LONG_COPY (64 << 10)
#define SMALL_REDUCE (16 << 10) /* Up to here, a second step costs more than it saves. */
#define COPY_BLOCK (128 << 10)  /* glibc copies a longer one in a slower way. */
#define LONGEST_READ (1 << 30)  /* The system stops short of 2 GiB. */
#define BLOCK 4096              /* Of partial results, which stay in the first-level cache. */

/* A slot holds one cell for all peers, or one for each rank. A short message shares its cache
 * line with the sequence number, so that one miss fetches both. */
typedef struct {
    _Atomic uint32_t sequence;
    bool same_for_all;
    bool more;       /* Its rank needs a further step. */
    bool unreadable; /* Its rank could not read a peer's memory in the step before. */
    uint64_t repeats;
    char cells[];
} Slot;

typedef struct {
    uint64_t total; /* The length of the whole buffer, of which this step carries a chunk. */
    char *address;  /* If set, the whole buffer is there, and `data` holds an `Owner`. */
    char data[];
} Cell;

typedef struct {
    pid_t pid;
    uint64_t token, *token_address;
} Owner;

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

static Cell *cell_in(const Group *group, Slot *slot, int index) {
    return (Cell *)(slot->cells + (index ? index * cell_stride(group) : 0));
}

static Cell *cell_from(const Group *group, int source) {
    Slot *slot = slot_of(group, source);
    return cell_in(group, slot, slot->same_for_all ? 0 : group->rank);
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
    for (; peer < group->size; peer++) {
        if (wait_for(group, slot_of(group, peer)) == OK) continue;
        group->token = 0; /* The caller will free what a peer may still be reading. */
        atomic_thread_fence(memory_order_seq_cst);
        return INTERRUPTED;
    }
    atomic_fetch_add_explicit(&total_wait_ns, now_ns() - began, memory_order_relaxed);
    return OK;
}

/* One step */

/* Sends from the length `direct_from` on go by their address, and are read directly. */
static Status take_step(Group *group, size_t step, size_t direct_from, bool unreadable) {
    group->sequence++;
    Slot *slot = slot_of(group, group->rank);
    size_t chunk = chunk_size(group, group->same_for_all);
    bool more = false;
    for (int peer = 0; peer < group->size; peer++) {
        if (peer == group->rank) continue;
        Buffer send = group->sends[peer], part = chunk_of(send, step, chunk);
        Cell *cell = cell_in(group, slot, group->same_for_all ? 0 : peer);
        bool is_direct = send.size >= direct_from;
        if (send.size >= LONG_COPY) group->before_long_work(group);
        if (is_direct) *(Owner *)cell->data = (Owner){getpid(), group->token, &group->token};
        else if (part.size) memcpy(cell->data, part.data, part.size);
        cell->total = send.size;
        cell->address = is_direct ? send.data : NULL;
        more |= is_direct ? !step : send.size > (step + 1) * chunk;
        if (group->same_for_all && send.size) break;
    }
    /* Last, since peers spin on this line, and each of their looks takes it away again. */
    slot->same_for_all = group->same_for_all;
    slot->more = more;
    slot->unreadable = unreadable;
    slot->repeats = group->repeats;
    return meet(group, slot);
}

static Status take_first_step(Group *group, size_t direct_from) {
    for (;;) {
        Status status = take_step(group, 0, direct_from, false);
        uint64_t repeats = group->repeats;
        group->repeats = 0;
        bool alike = true;
        for (int rank = 0; status == OK && rank < group->size; rank++)
            alike &= slot_of(group, rank)->repeats == repeats;
        if (alike) return status;
        if (repeats) return NOT_REPEATED;
    }
}

Buffer incoming(const Group *group, int source) {
    if (source == group->rank) return group->sends[source];
    Cell *cell = cell_from(group, source);
    return (Buffer){cell->data, cell->total};
}

/* Copy straight from a peer's memory. Its token comes last, to show that it still waited then. */
static bool read_peer(const Cell *cell, size_t offset, Buffer recv) {
    Owner owner = *(const Owner *)cell->data;
    for (size_t at = 0; at < recv.size; at += LONGEST_READ) {
        size_t size = min(LONGEST_READ, recv.size - at);
        uint64_t token = 0;
        struct iovec here[] = {{recv.data + at, size}, {&token, sizeof token}};
        struct iovec there[] = {{cell->address + offset + at, size},
                                {owner.token_address, sizeof token}};
        long read = syscall(SYS_process_vm_readv, (long)owner.pid, here, 2L, there, 2L, 0L);
        if (read != (long)(size + sizeof token) || token != owner.token) return false;
    }
    return true;
}

/* Returns whether every peer could be read. `done` is how much of this rank's own part is done. */
static bool copy_chunks(const Group *group, size_t step, bool at_once, size_t *done) {
    bool readable = true;
    for (int distance = 1; distance < group->size; distance++) { /* Not all at the same peer. */
        int peer = (group->rank + distance) % group->size;
        Cell *cell = cell_from(group, peer);
        size_t chunk = chunk_size(group, slot_of(group, peer)->same_for_all);
        Buffer part = chunk_of(group->recvs[peer], step, chunk);
        if (cell->address) readable = readable && (step || read_peer(cell, 0, group->recvs[peer]));
        else if (part.size) memcpy(part.data, cell->data, part.size);
    }
    /* This rank's own part goes along with the steps, which have just read it into the cache. */
    Buffer send = group->sends[group->rank], recv = group->recvs[group->rank];
    size_t chunk = chunk_size(group, group->same_for_all);
    size_t end = at_once ? recv.size : min(recv.size, *done + chunk);
    for (size_t size; *done < end; *done += size) {
        size = min(COPY_BLOCK, end - *done);
        if (recv.data != send.data) memcpy(recv.data + *done, send.data + *done, size);
    }
    return readable;
}

/* Returns whether every peer could be read. `done` is how much of the result is written. */
static bool reduce_chunks(Group *group, size_t step, const Reducer *reducer, size_t *done) {
    Buffer out = group->recvs[0];
    bool is_direct = cell_from(group, !group->rank)->address; /* Equal lengths go the same way. */
    size_t chunk = chunk_size(group, group->same_for_all), start = step * chunk;
    size_t end = is_direct ? out.size : min(out.size, start + chunk);
    size_t block = is_direct ? READ_BLOCK : group->size == 2 && !reducer->divide ? chunk : BLOCK;
    bool in_place = out.data == group->sends[group->rank].data;
    while (*done < end) {
        size_t size = min(block, end - *done);
        /* In place, only the last combination may write to `out`. */
        char *partial = in_place ? group->scratch + READ_BLOCK : out.data + *done;
        const char *total = NULL;
        for (int rank = 0; rank < group->size; rank++) {
            char *operand = total == partial ? group->scratch : partial;
            Cell *cell = rank == group->rank ? NULL : cell_from(group, rank);
            if (!cell) operand = group->sends[rank].data + *done;
            else if (!is_direct) operand = cell->data + (*done - start);
            else if (!read_peer(cell, *done, (Buffer){operand, size})) return false;
            char *result = rank == group->size - 1 ? out.data + *done : partial;
            if (total) reducer->combine(result, total, operand, size);
            total = total ? result : operand;
        }
        if (reducer->divide) reducer->divide(out.data + *done, size, group->size);
        *done += size;
    }
    return true;
}

/* Transfers */

Status begin_transfer(Group *group) { return take_first_step(group, SIZE_MAX); }

static bool lengths_agree(const Group *group, const Reducer *reducer) {
    for (int rank = 0; rank < group->size; rank++) {
        size_t due = group->recvs[rank].size;
        bool same_for_all = slot_of(group, rank)->same_for_all;
        if (reducer && same_for_all != group->same_for_all) return false;
        /* What a peer sends to all need not be for this rank. */
        if (incoming(group, rank).size != due && (due || !same_for_all)) return false;
    }
    return true;
}

static Status take_further_steps(Group *group, const Reducer *reducer, size_t direct_from) {
    if (!lengths_agree(group, reducer)) return WRONG_LENGTH;
    bool any_direct = false;
    for (int rank = 0; rank < group->size; rank++) {
        if (group->recvs[rank].size >= LONG_COPY) group->before_long_work(group);
        any_direct |= group->sends[rank].size >= direct_from;
    }
    for (size_t step = 0, done = 0;;) {
        bool more = false, unreadable = false;
        for (int rank = 0; rank < group->size; rank++) {
            more |= slot_of(group, rank)->more;
            unreadable |= slot_of(group, rank)->unreadable;
        }
        if (unreadable) { /* All ranks see that, and start over with the slots. `done` stands. */
            direct_from = group->single_copy_from = SIZE_MAX;
            step = 0;
            if (take_step(group, step, direct_from, false) != OK) return INTERRUPTED;
            continue;
        }
        bool readable = reducer ? reduce_chunks(group, step, reducer, &done)
                                : copy_chunks(group, step, any_direct || !more, &done);
        if (!more) return OK;
        if (take_step(group, ++step, direct_from, !readable) != OK) return INTERRUPTED;
    }
}

Status finish_transfer(Group *group) { return take_further_steps(group, NULL, SIZE_MAX); }

static Status take_all_steps(Group *group, const Reducer *reducer, size_t direct_from) {
    Status status = take_first_step(group, direct_from);
    return status == OK ? take_further_steps(group, reducer, direct_from) : status;
}

Status transfer(Group *group, const Reducer *reducer) {
    return take_all_steps(group, reducer, group->single_copy_from);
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
    /* Two ranks add as fast as they could divide the work, unless that saves them a copy. */
    bool is_long = send.size > step_capacity(group) && send.size / 2 >= group->single_copy_from;
    if (group->size > 2 ? send.size > SMALL_REDUCE : is_long)
        return all_reduce_by_parts(group, send, recv, reducer);
    for (int rank = 0; rank < group->size; rank++) {
        group->sends[rank] = send;
        group->recvs[rank] = recv;
    }
    group->same_for_all = true;
    return take_all_steps(group, reducer, SIZE_MAX); /* Through the slots: `recv` may be `send`. */
}

/* Reductions. Each element depends on no other, which `simd` tells the compiler. The operands may
 * be arrays of char, and a tensor from `torch.frombuffer` may begin at any byte. */

/* The loader picks one of two builds, which ThreadSanitizer does not survive. Both round alike. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__SANITIZE_THREAD__)
#define VECTORISED __attribute__((target_clones("avx2", "default"))) static void
#else
#define VECTORISED static void
#endif

#define COMBINE(name, type, expression)                                             \
    VECTORISED name(char *out, const char *left, const char *right, size_t size) {  \
        typedef type __attribute__((may_alias, aligned(1))) Element;                \
        _Pragma("omp simd") for (size_t i = 0; i < size / sizeof(type); i++) {      \
            type a = ((const Element *)left)[i], b = ((const Element *)right)[i];   \
            ((Element *)out)[i] = expression;                                       \
        }                                                                           \
    }
#define DIVIDE(name, type)                                                   \
    VECTORISED divide_##name(char *out, size_t size, int divisor) {          \
        typedef type __attribute__((may_alias, aligned(1))) Element;         \
        _Pragma("omp simd") for (size_t i = 0; i < size / sizeof(type); i++) \
            ((Element *)out)[i] /= (type)divisor;                            \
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
DIVIDE(float32, float)
DIVIDE(float64, double)
ORDER(float32, float, b != b) /* A NaN wins. */
ORDER(float64, double, b != b)
ORDER(int64, int64_t, false)
ORDER(int32, int32_t, false)
ORDER(int8, int8_t, false)
ORDER(uint8, uint8_t, false)

#define ONE(op, name, itemsize) {#op " " #name, itemsize, op##_##name, NULL}
#define PAIR(first, second, name, itemsize) ONE(first, name, itemsize), ONE(second, name, itemsize)
#define MEAN(name, itemsize) {"mean " #name, itemsize, sum_##name, divide_##name}

const Reducer reducers[] = {
    PAIR(sum, product, float32, 4),   PAIR(sum, product, float64, 8),
    PAIR(sum, product, complex64, 8), PAIR(sum, product, complex128, 16),
    PAIR(sum, product, int64, 8),     PAIR(max, min, float32, 4),
    PAIR(max, min, float64, 8),       PAIR(max, min, int64, 8),
    PAIR(max, min, int32, 4),         PAIR(max, min, int8, 1),
    PAIR(max, min, uint8, 1),         MEAN(float32, 4),
    MEAN(float64, 8),
};
const size_t reducer_count = sizeof reducers / sizeof *reducers;
