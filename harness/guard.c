/* A guard-page allocator behind posix_memalign, which is where TensorFlow gets the memory of every tensor.
 *
 * Each block has pages of its own, between pages that cannot be touched. Addresses are never used again, so a
 * freed block stays in quarantine for good. Tensors must be 64-byte aligned, which leaves slack after most of
 * them: it holds a canary. A damaged canary names the block but not the writer, so a second run can watch all
 * blocks of that size and single-step each write to their last page. */
#include "shim.h"

#include <errno.h>
#include <signal.h>
#include <stddef.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

extern void *__libc_memalign(size_t, size_t), *__libc_realloc(void *, size_t), *__libc_malloc(size_t);
extern void __libc_free(void *);

enum { OFF, OVERFLOW, UNDERFLOW };
enum { CANARY = 0xA5, TRAP_FLAG = 0x100 };
/* Each live block costs two mappings, and Linux allows a process 65,530 by default. */
enum { MOST_LIVE = 20000, CHUNKS = 1 << 20, PAGES_IN_CHUNK = 8 };

struct block {
    unsigned char *start;
    size_t size;
    int freed;
};

static int mode, live;
static size_t page, chunk, used, watched_size, arena_size, largest = SIZE_MAX;
static unsigned char *arena;
static struct block *blocks; /* One for each chunk: a large block is recorded in all of its chunks. */
static __thread struct block *stepping __attribute__((tls_model("initial-exec")));

static size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }
static unsigned char *page_of(unsigned char *byte) { return byte - (uintptr_t)byte % page; }
static unsigned char *last_page(const struct block *block) { return page_of(block->start + block->size - 1); }

static struct block *block_at(uintptr_t address) {
    size_t offset = address - (uintptr_t)arena;
    return offset < arena_size && blocks[offset / chunk].start ? &blocks[offset / chunk] : NULL;
}

static unsigned char *damaged_slack(const struct block *block) {
    for (unsigned char *byte = block->start + block->size; byte < last_page(block) + page; byte++)
        if (*byte != CANARY) return byte;
    return NULL;
}

void describe_block(uintptr_t address) {
    const struct block *block = block_at(address);
    if (!block) return;
    say("block size %zu offset %ld %s", block->size, (long)(address - (uintptr_t)block->start),
        block_at((uintptr_t)block->start)->freed ? "freed" : "live");
}

static void *guarded(size_t alignment, size_t size) {
    if (!mode || !size || size > arena_size / 16 || alignment > page || live > MOST_LIVE) return NULL;
    /* The two modes space blocks differently, so a far jump does not land in the same freed block in both. */
    size_t pages = round_up(size, page), span = round_up(pages, chunk) + chunk * (mode == OVERFLOW ? 1 : 2);
    size_t offset = __atomic_fetch_add(&used, span, __ATOMIC_RELAXED);
    if (offset + span > arena_size) return NULL;
    unsigned char *first = arena + offset + chunk / 2;
    if (mprotect(first, pages, PROT_READ | PROT_WRITE)) return NULL;
    struct block block = {mode == OVERFLOW ? first + pages - round_up(size, alignment) : first, size, 0};
    memset(block.start + size, CANARY, first + pages - block.start - size);
    for (size_t i = 0; i < span / chunk; i++) blocks[offset / chunk + i] = block;
    if (size == watched_size) mprotect(last_page(&block), page, PROT_READ);
    __atomic_add_fetch(&live, 1, __ATOMIC_RELAXED);
    return block.start;
}

int posix_memalign(void **memory, size_t alignment, size_t size) {
    if (alignment < sizeof(void *) || alignment & (alignment - 1)) return EINVAL;
    void *found = size <= largest ? guarded(alignment, size) : NULL;
    if (!found && size <= largest) found = __libc_memalign(alignment, size);
    if (!found) {
        say("refused %zu", size); /* A crash that follows may be the doing of our own cap. */
        return ENOMEM;
    }
    *memory = found;
    return 0;
}

/* The bad_alloc that follows a refusal here can end as a null dereference in pybind11, which holds no GIL. */
void *malloc(size_t size) {
    void *memory = __libc_malloc(size);
    if (!memory) say("out of memory for %zu", size);
    return memory;
}

void free(void *memory) {
    struct block *block = block_at((uintptr_t)memory);
    if (!block) {
        __libc_free(memory);
        return;
    }
    unsigned char *damage = block->freed || memory != block->start ? memory : damaged_slack(block);
    if (damage) {
        say(damage == memory ? "bad free" : "canary");
        describe_block((uintptr_t)damage);
        raise(SIGSEGV);
    }
    block->freed = 1;
    unsigned char *first = page_of(block->start);
    mmap(first, last_page(block) + page - first, PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
         -1, 0);
    __atomic_sub_fetch(&live, 1, __ATOMIC_RELAXED);
}

void *realloc(void *memory, size_t size) {
    const struct block *block = block_at((uintptr_t)memory);
    if (!block) return __libc_realloc(memory, size);
    void *moved = __libc_malloc(size);
    if (!moved) return NULL;
    memcpy(moved, memory, size < block->size ? size : block->size);
    free(memory);
    return moved;
}

#if defined(__x86_64__)
int watch_fault(uintptr_t address, ucontext_t *context) {
    struct block *block = block_at(address);
    if (!block || block->size != watched_size || block_at((uintptr_t)block->start)->freed) return 0;
    if (page_of((unsigned char *)address) != last_page(block) || context->uc_mcontext.gregs[REG_ERR] & 16) return 0;
    mprotect(last_page(block), page, PROT_READ | PROT_WRITE);
    stepping = block;
    context->uc_mcontext.gregs[REG_EFL] |= TRAP_FLAG;
    return 1;
}

int watch_step(ucontext_t *context, uintptr_t *damaged) {
    struct block *block = stepping;
    if (!block) return 0;
    stepping = NULL;
    context->uc_mcontext.gregs[REG_EFL] &= ~TRAP_FLAG;
    *damaged = (uintptr_t)damaged_slack(block);
    if (!*damaged) mprotect(last_page(block), page, PROT_READ);
    return !*damaged;
}
#else
int watch_fault(uintptr_t address, ucontext_t *context) { return 0; }
int watch_step(ucontext_t *context, uintptr_t *damaged) { return 0; }
#endif

/* Refuse any one block above this size, at once and without touching a page. */
void fuzzcrash_refuse_above(size_t size) { largest = size; }

/* Guard all later blocks at their end (1) or their start (2), and watch those of one size. Returns 0 on success. */
int fuzzcrash_guard(int wanted, size_t watch) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    page = sysconf(_SC_PAGESIZE);
    chunk = page * PAGES_IN_CHUNK;
    arena = mmap(NULL, chunk * CHUNKS, PROT_NONE, flags, -1, 0);
    blocks = mmap(NULL, sizeof *blocks * CHUNKS, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (arena == MAP_FAILED || blocks == MAP_FAILED) return -1;
    arena_size = chunk * CHUNKS;
#if defined(__x86_64__)
    watched_size = watch;
#endif
    mode = wanted;
    return 0;
}
