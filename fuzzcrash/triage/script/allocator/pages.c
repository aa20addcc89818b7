#define _GNU_SOURCE
#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* Each block gets pages of its own, between closed ones. A freed block is closed, and never used again. */
void *__libc_memalign(size_t, size_t), __libc_free(void *);
enum { PAGE = 4096, GAP = 8 * PAGE, PAGES = 1 << 23, MOST_LIVE = 25000, CANARY = 0x5A };
static char *arena;
static size_t used, live;
static struct block { char *start, *end; int stepped; } *blocks; /* By the first and the last page of each. */
void start_stepping(struct block *block) __attribute__((weak));

static char *page_of(const char *byte) { return (char *)((size_t)byte & -(size_t)PAGE); }
static struct block *block_at(const char *byte) {
  return arena && (size_t)(byte - arena) / PAGE < PAGES ? &blocks[(byte - arena) / PAGE] : NULL;
}

static void *guarded(size_t alignment, size_t size, int is_tensor) {
  if (!arena || !size || size >> 30 || alignment > PAGE || live > MOST_LIVE) return __libc_memalign(alignment, size);
  size_t length = (size + PAGE - 1) / PAGE * PAGE;
  char *first = arena + __sync_add_and_fetch(&used, GAP + length) - length;
  if (!block_at(first + length + GAP) || mprotect(first, length, PROT_READ | PROT_WRITE)) return __libc_memalign(alignment, size);
  char *start = AT_THE_END ? first + (length - size) / alignment * alignment : first;
  memset(start + size, CANARY, first + length - start - size); /* Alignment leaves some bytes before the closed page. */
  *block_at(first) = *block_at(first + length - 1) = (struct block){start, start + size};
  __sync_add_and_fetch(&live, 1);
  if (is_tensor && start_stepping) start_stepping(block_at(first + length - 1));
  return start;
}

void free(void *memory) {
  struct block *block = block_at(memory);
  if (!block) return __libc_free(memory);
  char *first = page_of(memory), *end = page_of(block->end + PAGE - 1);
  if (block->start != memory) raise(SIGSEGV); /* It was freed before, or is no block. */
  block->start = NULL, block_at(end - 1)->stepped = 0;
  mprotect(end - PAGE, PAGE, PROT_READ);
  for (char *byte = block->end; byte < end; byte++)
    if (*byte != CANARY) raise(SIGSEGV); /* Something has written past the block. */
  mmap(first, end - first, PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  __sync_sub_and_fetch(&live, 1);
}

/* TensorFlow takes tensors from posix_memalign, or from the aligned operator new. */
int posix_memalign(void **memory, size_t alignment, size_t size) { return (*memory = guarded(alignment, size, 1)) ? 0 : ENOMEM; }
void *_ZnwmSt11align_val_tRKSt9nothrow_t(size_t size, size_t alignment) { return guarded(alignment, size, 1); }

void start_guarding(void) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  blocks = mmap(NULL, sizeof *blocks * PAGES, PROT_READ | PROT_WRITE, flags, -1, 0);
  arena = mmap(NULL, (size_t)PAGES * PAGE, PROT_NONE, flags, -1, 0);
}
