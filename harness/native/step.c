/* Exact bounds: catch an access to the very first byte past a tensor. A guard page alone misses it, because a tensor is
 * 64-byte aligned. Three floats, for example, are followed by 52 bytes of slack before their guard page.
 *
 * As a kernel starts, the last page of each tensor is closed, which means made inaccessible. A read of it faults, and
 * its address is checked. The page is then opened while that one instruction runs under the trap flag. A read is judged
 * by its first byte, so vectorised code may load the whole vector that holds the last element.
 *
 * A write opens the page until the next kernel, because the canary in the slack shows a bad one later. A second run
 * then finds the writer, by watching the blocks of that size and single-stepping their writes. */
#include "guard.h"

#include <link.h>
#include <sys/mman.h>

enum { MOST_OPEN = 256 };
/* One instruction can touch this many blocks, if it gathers. */
enum { MOST_OPERANDS = 16 };
enum { TRAP_FLAG = 0x100, IS_WRITE = 2, IS_FETCH = 16 };

static size_t watched_size;
static int is_sparing;
static int exact, steps_of_a_kernel, steps_left;
static uintptr_t libc_start, libc_size;
static struct block *left_open[MOST_OPEN];
static unsigned open_count;
static PER_THREAD struct block *stepping[MOST_OPERANDS];
static PER_THREAD int stepping_count;

static void open_page(struct block *block) {
    block->closed = 0;
    mprotect(last_page(block), page, PROT_READ | PROT_WRITE);
}

static void close_page(struct block *block) {
    if (!block->stepped) return;
    block->closed = 1;
    mprotect(last_page(block), page, watched_size ? PROT_READ : PROT_NONE);
}

/* Have a block closed when the next kernel starts. A race here, or too many blocks, only leaves one unchecked. */
static void close_later(struct block *block) {
    left_open[__atomic_fetch_add(&open_count, 1, __ATOMIC_RELAXED) % MOST_OPEN] = block;
}

void step_next_kernel(void) {
    if (!exact) return;
    steps_left = steps_of_a_kernel;
    unsigned count = __atomic_exchange_n(&open_count, 0, __ATOMIC_RELAXED);
    for (unsigned i = 0; i < count && i < MOST_OPEN; i++) {
        struct block *block = __atomic_exchange_n(&left_open[i], NULL, __ATOMIC_RELAXED);
        if (block) close_page(block);
    }
}

/* Exact bounds step only tensors. Other blocks may hold a mutex or a buffer for a system call, and Linux fails those on
 * a closed page. */
void step_new_block(struct block *block, int is_tensor) {
    const int has_slack = (uintptr_t)(block->start + block->size) % page != 0;
    block->stepped = exact ? is_tensor && has_slack && !is_sparing : block->size == watched_size;
    if (block->stepped) exact ? close_later(block) : close_page(block);
}

/* While this is on, new tensors are left out of exact bounds. */
void fuzzcrash_spare_new_tensors(int is_on) { is_sparing = is_on; }

void step_no_more(struct block *block) {
    block->stepped = 0;
    if (block->closed) open_page(block);
}

/* The C library's memcpy reads in overlapping vectors, whose first bytes may all be in bounds. So before a copy that
 * leaves its block, this touches the first byte outside, which faults. */
static void *copy(void *to, const void *from, size_t size) {
    /* This name of memmove is not the one that is replaced here, and needs no lookup. */
    extern void *libc_memmove(void *, const void *, size_t, size_t) __asm__("__memmove_chk");
    if (delegate.memmove) return delegate.memmove(to, from, size);
    const struct block *block = exact && (uintptr_t)from - (uintptr_t)arena < arena_size ? block_at((uintptr_t)from) : NULL;
    if (block && block->closed && size) {
        const volatile unsigned char *first = from, *end = block->start + block->size;
        if (first < block->start || first >= end) (void)*first;
        else if (size > (size_t)(end - first)) (void)*end;
    }
    return libc_memmove(to, from, size, SIZE_MAX);
}

void *memcpy(void *to, const void *from, size_t size) { return copy(to, from, size); }
void *memmove(void *to, const void *from, size_t size) { return copy(to, from, size); }

#if defined(__x86_64__)
static int find_libc(struct dl_phdr_info *library, size_t size, void *function) {
    (void)size;
    for (int i = 0; i < library->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &library->dlpi_phdr[i];
        libc_start = library->dlpi_addr + segment->p_vaddr, libc_size = segment->p_memsz;
        if (segment->p_type == PT_LOAD && (uintptr_t)function - libc_start < libc_size) return 1;
    }
    return 0;
}

void fuzzcrash_watch(size_t size, int steps) {
    watched_size = size, steps_of_a_kernel = steps;
    exact = guard_mode == EXACT && !size && steps && dl_iterate_phdr(find_libc, mprotect);
}

int step_fault(uintptr_t address, ucontext_t *context) {
    greg_t *registers = context->uc_mcontext.gregs;
    if (reads_excused > 0 && address - (uintptr_t)arena < arena_size && !(registers[REG_ERR] & (IS_WRITE | IS_FETCH))) {
        reads_excused--;
        return !mprotect((void *)(address - address % page), page, PROT_READ);
    }
    struct block *block = block_at(address);
    if (!block || block->freed || address - (uintptr_t)last_page(block) >= page || registers[REG_ERR] & IS_FETCH) return 0;
    /* The string functions of the C library read past a string on purpose, and never into another page. */
    const int is_excused = !(registers[REG_ERR] & IS_WRITE) && registers[REG_RIP] - libc_start < libc_size;
    if (block->stepped && address - (uintptr_t)block->start >= block->size && !is_excused) return 0;
    open_page(block);
    if (!block->stepped) return 1; /* Another thread closed it just as it was being freed. */
    if (exact && (registers[REG_ERR] & IS_WRITE || steps_left-- <= 0)) {
        close_later(block);
    } else if (stepping_count < MOST_OPERANDS) {
        stepping[stepping_count++] = block;
        registers[REG_EFL] |= TRAP_FLAG;
    }
    return 1;
}

int step_done(ucontext_t *context, uintptr_t *damaged) {
    if (!stepping_count) return 0;
    context->uc_mcontext.gregs[REG_EFL] &= ~TRAP_FLAG;
    while (stepping_count && !*damaged) {
        struct block *block = stepping[--stepping_count];
        if (watched_size && block->stepped) *damaged = (uintptr_t)damaged_slack(block);
        close_page(block);
    }
    return !*damaged;
}
#else
void fuzzcrash_watch(size_t size, int steps) {}
int step_fault(uintptr_t address, ucontext_t *context) { return 0; }
int step_done(ucontext_t *context, uintptr_t *damaged) { return 0; }
#endif
