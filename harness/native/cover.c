/* One-shot breakpoints on basic blocks. The fork server arms them, and its children inherit them.
 *
 * A hit is noted in memory that all lanes share, and the byte is put back, so a block costs one trap in its life.
 * The code is a private mapping of its file: dropping the changed pages brings back the library as it was built.
 *
 * On request, a child also puts breakpoints on comparisons, and logs their operands. */
#include "shim.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

enum { KEEP_THE_OLD_MAPPING = 4 }; /* MREMAP_DONTUNMAP, which older headers lack. */
enum { BREAKPOINT = 0xCC, MOST_LIBRARIES = 64, MOST_SITES = 4096, HITS_OF_A_SITE = 6, MOST_ENTRIES = 1024 };

static struct library {
    unsigned char *base, *pages, *bytes; /* `bytes` has the first byte of each block. */
    uint32_t *offsets;
    uint16_t *seen, *restored;
    size_t count, length;
    void *clean; /* A second mapping of the same code, with no breakpoint, or NULL. */
} libraries[MOST_LIBRARIES];
static int library_count, next_fork_is_clean;

/* The number of the target that is credited with each new block, and the count of new blocks in this process. */
uint16_t fuzzcrash_owner = 1;
uint32_t fuzzcrash_fresh;

/* A `cmp` instruction, as fuzzcrash/native/comparisons.py describes it. A register of -1 is none. */
struct site {
    uint32_t offset;
    uint8_t library, length, width;
    struct operand {
        int64_t number;
        int8_t base, index;
        uint8_t scale, in_memory;
    } operands[2];
};

static struct watched {
    struct site site;
    unsigned char *code, byte;
    unsigned hits;
} watched[MOST_SITES];
static size_t watched_count, entry_count;
struct entry {
    uint64_t site;
    int64_t left, right;
} fuzzcrash_operands[MOST_ENTRIES];

#if defined(__x86_64__)
/* An operand, moved to the top of 64 bits, where comparing gives the flags of its own width. */
static int fetch(const struct operand *operand, size_t width, const greg_t *registers, uint64_t *found) {
    uint64_t value = operand->number;
    if (operand->base >= 0) value += registers[operand->base];
    if (operand->index >= 0) value += (uint64_t)registers[operand->index] * operand->scale;
    if (operand->in_memory) {
        /* The address may be wild or guarded, and then the fault must be the instruction's own. */
        struct iovec here = {&value, width}, there = {(void *)value, width};
        int error = errno;
        ssize_t length = process_vm_readv(getpid(), &here, 1, &there, 1, 0);
        errno = error;
        if (length != (ssize_t)width) return 0;
    }
    *found = value << (64 - 8 * width);
    return 1;
}

/* Log a comparison and do its work. The breakpoint can then stay for the next round of a loop, with no single step. */
static int compare_hit(unsigned char *code, greg_t *registers) {
    enum { CARRY = 1, ZERO = 0x40, SIGN = 0x80, OVERFLOW = 0x800 };
    struct watched *one = watched;
    while (one < watched + watched_count && one->code != code) one++;
    if (one == watched + watched_count) return 0;
    uint64_t left, right;
    size_t width = one->site.width, shift = 64 - 8 * width;
    int readable = fetch(&one->site.operands[0], width, registers, &left) && fetch(&one->site.operands[1], width, registers, &right);
    if (!readable || ++one->hits >= HITS_OF_A_SITE) *code = one->byte;
    if (!readable) return 0;
    size_t place = __atomic_fetch_add(&entry_count, 1, __ATOMIC_RELAXED);
    if (place < MOST_ENTRIES) fuzzcrash_operands[place] = (struct entry){one - watched, (int64_t)left >> shift, (int64_t)right >> shift};
    int64_t gap;
    int overflow = __builtin_sub_overflow((int64_t)left, (int64_t)right, &gap);
    registers[REG_EFL] &= ~(CARRY | ZERO | SIGN | OVERFLOW);
    registers[REG_EFL] |= (left < right ? CARRY : 0) | (gap ? 0 : ZERO) | (gap < 0 ? SIGN : 0) | (overflow ? OVERFLOW : 0);
    registers[REG_RIP] += one->site.length - 1;
    return 1;
}
#endif

/* Watch these comparisons in place of the earlier ones. Returns how many entries the earlier ones have logged. */
size_t fuzzcrash_compare(const struct site *sites, size_t count, unsigned char *const *bases) {
    while (watched_count) {
        struct watched *one = &watched[watched_count - 1];
        *one->code = one->byte;
        watched_count--;
    }
    size_t logged = __atomic_exchange_n(&entry_count, 0, __ATOMIC_SEQ_CST);
    for (size_t i = 0; i < count && i < MOST_SITES; i++) {
        static unsigned char nowhere; /* For a library whose code cannot be changed. */
        unsigned char *base = bases[sites[i].library], *code = base ? base + sites[i].offset : &nowhere;
        watched[i] = (struct watched){sites[i], code, *code, 0};
        __atomic_store_n(&watched_count, i + 1, __ATOMIC_SEQ_CST);
        __atomic_store_n(code, BREAKPOINT, __ATOMIC_SEQ_CST);
    }
    return logged < MOST_ENTRIES ? logged : MOST_ENTRIES;
}

int cover_is_armed(void) { return library_count; }

int cover_hit(ucontext_t *context) {
#if defined(__x86_64__)
    unsigned char *code = (unsigned char *)context->uc_mcontext.gregs[REG_RIP] - 1;
    if (compare_hit(code, context->uc_mcontext.gregs)) return 1;
    for (struct library *one = libraries; one < libraries + library_count; one++) {
        size_t offset = code - one->base, low = 0, high = one->count;
        while (low < high) {
            size_t middle = (low + high) / 2;
            if (one->offsets[middle] < offset) low = middle + 1;
            else high = middle;
        }
        if (low == one->count || one->offsets[low] != offset || one->bytes[low] == BREAKPOINT) continue;
        /* Two threads may trap at once. Both write the same byte, and one of them counts the block. */
        uint16_t unseen = 0;
        __atomic_store_n(code, one->bytes[low], __ATOMIC_SEQ_CST);
        if (__atomic_compare_exchange_n(&one->seen[low], &unseen, fuzzcrash_owner, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
            __atomic_add_fetch(&fuzzcrash_fresh, 1, __ATOMIC_RELAXED);
        context->uc_mcontext.gregs[REG_RIP]--;
        return 1;
    }
    /* A comparison's breakpoint has just been taken out, here or by another thread. */
    for (struct library *one = libraries; one < libraries + library_count; one++)
        if ((size_t)(code - one->pages) < one->length && *code != BREAKPOINT) {
            context->uc_mcontext.gregs[REG_RIP]--;
            return 1;
        }
#endif
    return 0;
}

/* The server's handler for breakpoints. It runs no kernel, but a library's fork handler may be among the blocks. */
static void on_trap(int number, siginfo_t *info, void *context) {
    if (cover_hit(context)) return;
    signal(number, SIG_DFL);
    raise(number);
}

/* Arm the blocks of one library that `seen` lacks. `offsets` is sorted. Returns 0 on success. */
int fuzzcrash_cover(unsigned char *base, const uint32_t *offsets, size_t count, uint16_t *seen) {
    unsigned char *first = base + offsets[0] / getpagesize() * getpagesize();
    size_t length = base + offsets[count - 1] + 1 - first;
    if (library_count == MOST_LIBRARIES || mprotect(first, length, PROT_READ | PROT_WRITE | PROT_EXEC)) return -1;
    /* A mapping of its own leaves the heap as it is, and a child's wild write cannot reach another's copy. */
    uint32_t *tables = mmap(NULL, count * 7, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (tables == MAP_FAILED) return -1;
    uint16_t *restored = (uint16_t *)(tables + count);
    struct library one = {base, first, (unsigned char *)(restored + count), tables, seen, restored, count, length, NULL};
    /* Linux has done this for the mapping of a file since 5.13. */
    const size_t whole = (length + getpagesize() - 1) / getpagesize() * getpagesize();
    one.clean = (void *)syscall(SYS_mremap, first, whole, whole, MREMAP_MAYMOVE | KEEP_THE_OLD_MAPPING, NULL);
    if (one.clean == MAP_FAILED) one.clean = NULL;
    memcpy(tables, offsets, count * sizeof *offsets);
    libraries[library_count++] = one;
    __sigaction(SIGTRAP, &(struct sigaction){.sa_sigaction = on_trap, .sa_flags = SA_SIGINFO}, NULL);
    for (size_t i = 0; i < count; i++) {
        one.bytes[i] = base[offsets[i]];
        if (!(restored[i] = seen[i])) base[offsets[i]] = BREAKPOINT;
    }
    return 0;
}

/* Take out the breakpoints that any child has hit, so that the next one does not pay for them again. */
void fuzzcrash_catch_up(void) {
    enum { STRIDE = 256 };
    for (struct library *one = libraries; one < libraries + library_count; one++)
        for (size_t start = 0; start < one->count; start += STRIDE) {
            size_t end = start + STRIDE < one->count ? start + STRIDE : one->count;
            if (!memcmp(one->seen + start, one->restored + start, (end - start) * sizeof *one->seen)) continue;
            for (size_t i = start; i < end; i++)
                if ((one->restored[i] = one->seen[i])) one->base[one->offsets[i]] = one->bytes[i];
        }
}

/* Say whether the next child is to have no breakpoint. Its fork then leaves out the changed code, whose page tables take
 * as long to copy and to drop as all the others. */
void fuzzcrash_fork_clean(int is_clean) {
    if (is_clean == next_fork_is_clean) return;
    next_fork_is_clean = is_clean;
    for (struct library *one = libraries; one < libraries + library_count; one++)
        if (one->clean) madvise(one->pages, one->length, is_clean ? MADV_DONTFORK : MADV_DOFORK);
}

/* Fill the holes that such a fork has left, before the fork handler of any library runs. */
static void after_fork(void) {
    for (struct library *one = libraries; next_fork_is_clean && one < libraries + library_count; one++) {
        if (one->clean && mremap(one->clean, one->length, one->length, MREMAP_MAYMOVE | MREMAP_FIXED, one->pages) == MAP_FAILED) abort();
        one->clean = NULL;
    }
    next_fork_is_clean = 0;
}

__attribute__((constructor)) static void be_first_after_a_fork(void) { pthread_atfork(NULL, NULL, after_fork); }

void fuzzcrash_uncover(void) {
    fuzzcrash_fork_clean(0);
    while (library_count) {
        struct library *one = &libraries[--library_count];
        if (one->clean) munmap(one->clean, one->length);
        madvise(one->pages, one->length, MADV_DONTNEED);
        mprotect(one->pages, one->length, PROT_READ | PROT_EXEC);
        munmap(one->offsets, one->count * 7);
    }
    signal(SIGTRAP, SIG_DFL);
}
