/* Device memory. Its addresses cannot be touched by the host, as on a real GPU, and its bytes are kept elsewhere.
 *
 * No kernel runs, and any kernel might have written to any block. So bytes are known only if the host has copied or set
 * them, and has launched nothing since. All other bytes read as the fill, a 64-bit word that the sandbox chooses. Such
 * a read is logged, and the sandbox then tries other fills to see whether a crash depends on it. */
#include "dry.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { GAP = 1 << 16, GRANULE = 2 << 20 };
static const size_t SPACE = 1UL << 40;

struct block {
    char *start, *bytes; /* A device block has bytes once they are written. Pinned memory of the host is its own. */
    size_t size;
    size_t known_from, known_to; /* The offsets between which the host has written. */
    long known_at; /* The number of launches when it did. */
    int is_charged;
};

size_t memory_size = 2UL << 30;
static uint64_t fill;
static int is_guarded;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct block *blocks; /* Sorted by their start. */
static size_t count, room, charged;
static char *space, *cursor;

void read_memory_settings(void) {
    const char *size = getenv("FUZZCRASH_DRY_MEMORY"), *word = getenv("FUZZCRASH_DRY_FILL");
    if (size) memory_size = strtoull(size, NULL, 10);
    if (word) fill = strtoll(word, NULL, 10);
    is_guarded = getenv("FUZZCRASH_DRY_GUARD") != NULL;
}

static int is_on_device(const void *address) { return space && (size_t)((const char *)address - space) < SPACE; }

/* How many blocks start at or before an address. */
static size_t blocks_up_to(const void *address) {
    size_t low = 0, high = count;
    while (low < high) {
        const size_t middle = (low + high) / 2;
        if (blocks[middle].start <= (const char *)address) low = middle + 1;
        else high = middle;
    }
    return low;
}

/* The block that an address is in, or at most `reach` bytes past. */
static struct block *block_at(const void *address, size_t reach) {
    const size_t before = blocks_up_to(address);
    struct block *block = before ? &blocks[before - 1] : NULL;
    return block && (size_t)((const char *)address - block->start) < block->size + reach ? block : NULL;
}

static void add_block(struct block block) {
    const size_t at = blocks_up_to(block.start);
    if (count == room) blocks = realloc(blocks, (room = 2 * room + 256) * sizeof *blocks);
    memmove(&blocks[at + 1], &blocks[at], (count++ - at) * sizeof *blocks);
    blocks[at] = block;
    charged += block.is_charged ? block.size : 0;
}

/* Addresses are used again only once all have been, and a gap follows each block. */
static char *free_addresses(size_t size, size_t alignment) {
    if (!space) cursor = space = mmap(NULL, SPACE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    for (int laps = 0; laps < 2 && space != MAP_FAILED && size < SPACE / 2;) {
        char *start = (char *)(((uintptr_t)cursor + alignment - 1) / alignment * alignment), *end = start + size + GAP;
        const size_t before = blocks_up_to(end);
        char *taken = before ? blocks[before - 1].start + blocks[before - 1].size + GAP : NULL;
        if (end > space + SPACE) cursor = space, laps++;
        else if (taken > start && is_on_device(blocks[before - 1].start)) cursor = taken;
        else return cursor = end, start;
    }
    return NULL;
}

static int new_block(char **address, size_t size, size_t alignment, int is_charged) {
    if (context_error() || !size) return size ? context_error() : INVALID_VALUE;
    pthread_mutex_lock(&lock);
    char *start = !is_charged || size <= memory_size - charged ? free_addresses(size, alignment) : NULL;
    if (start) add_block((struct block){.start = start, .size = size, .is_charged = is_charged});
    pthread_mutex_unlock(&lock);
    /* A crash that follows may be the doing of our own cap. A real allocator waits and then raises. */
    if (!start) say("refused %zu", size);
    return start ? (*address = start, SUCCESS) : OUT_OF_MEMORY;
}

static int allocate(char **address, size_t size) { return new_block(address, size, 512, 1); }
static int allocate_any(char **address, size_t size) { return size ? allocate(address, size) : (*address = NULL, SUCCESS); }
static int runtime_allocate(char **address, size_t size) { return runtime(allocate_any(address, size)); }
static int the_pool(void **pool) { return *pool = &the_context, SUCCESS; }
static int pool_attribute(void *pool, int which, uint64_t *bytes) {
    enum { FIRST_COUNT_OF_BYTES = 4 };
    return which < FIRST_COUNT_OF_BYTES ? (*(int *)bytes = 1) : (*bytes = charged), SUCCESS;
}

static int reserve(char **address, size_t size) { return new_block(address, size, GRANULE, 0); }
static int granularity(size_t *bytes) { return *bytes = GRANULE, SUCCESS; }
static int create_backing(void **handle, size_t size) { return size > memory_size ? OUT_OF_MEMORY : create(handle); }
static int memory_info(size_t *left, size_t *total) { return *left = memory_size - charged, *total = memory_size, SUCCESS; }

static int allocate_pinned(char **address, size_t size) {
    char *start = size ? mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) : NULL;
    if (start == MAP_FAILED) return say("refused %zu", size), OUT_OF_MEMORY;
    pthread_mutex_lock(&lock);
    if (start) add_block((struct block){.start = start, .bytes = start, .size = size});
    pthread_mutex_unlock(&lock);
    return *address = start, SUCCESS;
}

static int release(char *start) {
    pthread_mutex_lock(&lock);
    struct block *block = block_at(start, 0);
    const int is_a_block = block && block->start == start;
    if (is_a_block) {
        if (is_on_device(start)) free(block->bytes);
        else munmap(start, block->size);
        charged -= block->is_charged ? block->size : 0;
        memmove(block, block + 1, (&blocks[--count] - block) * sizeof *block);
    }
    pthread_mutex_unlock(&lock);
    return is_a_block || !start ? SUCCESS : INVALID_VALUE;
}

static int runtime_release(char *start) { return runtime(release(start)); }

/* The device block that holds all of a range. Under guard pages, a range that runs off its block faults. */
static struct block *block_for(const char *address, size_t size, int is_written) {
    struct block *block = is_on_device(address) ? block_at(address, GAP) : NULL;
    const size_t offset = block ? address - block->start : 0;
    if (block && offset <= block->size && size <= block->size - offset) return block;
    if (block && is_guarded) {
        volatile char *beyond = block->start + (offset > block->size ? offset : block->size);
        say("block size %zu offset %zu live", block->size, (size_t)(beyond - block->start));
        if (is_written) *beyond = 0;
        else (void)*beyond;
    }
    /* With its usual allocator, TensorFlow takes its tensors from one large block, inside which the real driver would
     * allow this. */
    if (is_on_device(address)) doubt("it refused a copy that a pool of memory would have allowed");
    return NULL;
}

static int is_known(const struct block *block, const char *address, size_t size) {
    const size_t from = address - block->start;
    return block->known_at == launches && block->known_from <= from && from + size <= block->known_to;
}

/* A block keeps one known range, which grows by a write that touches it. */
static void note_written(struct block *block, const char *address, size_t size) {
    const size_t from = address - block->start, to = from + size;
    const int touches = block->known_at == launches && from <= block->known_to && block->known_from <= to;
    if (!touches || from < block->known_from) block->known_from = from;
    if (!touches || to > block->known_to) block->known_to = to;
    block->known_at = launches;
}

static char *bytes_at(struct block *block, const char *address) {
    if (!block->bytes) block->bytes = calloc(1, block->size);
    if (!block->bytes) say("refused %zu", block->size);
    return block->bytes ? block->bytes + (address - block->start) : NULL;
}

static void repeat(char *to, size_t size, uint64_t word) {
    for (; size >= sizeof word; to += sizeof word, size -= sizeof word) memcpy(to, &word, sizeof word);
    memcpy(to, &word, size);
}

static int copy_to_host(char *to, struct block *source, const char *from, size_t size) {
    if (is_known(source, from, size)) return memcpy(to, source->bytes + (from - source->start), size), SUCCESS;
    say("dry read");
    return repeat(to, size, fill), SUCCESS;
}

static int copy_to_device(struct block *target, char *to, struct block *source, const char *from, size_t size) {
    if (source && !is_known(source, from, size)) return target->known_from = target->known_to = 0, SUCCESS;
    char *bytes = bytes_at(target, to);
    if (!bytes) return OUT_OF_MEMORY;
    memmove(bytes, source ? source->bytes + (from - source->start) : from, size);
    return note_written(target, to, size), SUCCESS;
}

static int copy(char *to, int to_device, const char *from, int from_device, size_t size) {
    const int error = from_device && !to_device ? wait_for_device() : context_error();
    if (error || !size) return error;
    if (!to || !from) return INVALID_VALUE;
    /* All memory shares one space of addresses, so the real driver goes by where a pointer lies. */
    if (!is_on_device(to) && !is_on_device(from)) {
        if (!to_device && !from_device) return memmove(to, from, size), SUCCESS;
        return doubt("it was asked to copy host memory as if it were on the device"), INVALID_VALUE;
    }
    to_device = is_on_device(to);
    pthread_mutex_lock(&lock);
    struct block *source = is_on_device(from) ? block_for(from, size, 0) : NULL;
    struct block *target = to_device ? block_for(to, size, 1) : NULL;
    const int result = (is_on_device(from) && !source) || (to_device && !target) ? INVALID_VALUE
                     : to_device ? copy_to_device(target, to, source, from, size) : copy_to_host(to, source, from, size);
    pthread_mutex_unlock(&lock);
    return result;
}

static int host_to_device(char *to, const char *from, size_t size) { return copy(to, 1, from, 0, size); }
static int device_to_host(char *to, const char *from, size_t size) { return copy(to, 0, from, 1, size); }
static int device_to_device(char *to, const char *from, size_t size) { return copy(to, 1, from, 1, size); }
static int either_way(char *to, const char *from, size_t size) { return copy(to, is_on_device(to), from, is_on_device(from), size); }
static int runtime_copy(char *to, const char *from, size_t size) { return runtime(either_way(to, from, size)); }

static int set(char *to, uint32_t word, size_t size) {
    if (context_error() || !size) return context_error();
    if (to && !is_on_device(to)) return doubt("it was asked to set host memory as if on the device"), INVALID_VALUE;
    pthread_mutex_lock(&lock);
    struct block *block = block_for(to, size, 1);
    const int is_zero_already = block && !block->bytes && !word;
    char *bytes = block ? bytes_at(block, to) : NULL;
    if (bytes && !is_zero_already) repeat(bytes, size, word * 0x100000001UL);
    if (bytes) note_written(block, to, size);
    pthread_mutex_unlock(&lock);
    return bytes ? SUCCESS : block ? OUT_OF_MEMORY : INVALID_VALUE;
}

static int set_bytes(char *to, unsigned char byte, size_t size) { return set(to, byte * 0x01010101U, size); }
static int runtime_set(char *to, int byte, size_t size) { return runtime(set_bytes(to, byte, size)); }

static int set_words(char *to, uint32_t word, size_t words) {
    return (uintptr_t)to % sizeof word || words > SIZE_MAX / sizeof word ? INVALID_VALUE : set(to, word, words * sizeof word);
}

static int address_range(char **start, size_t *size, const char *address) {
    enum { NOT_FOUND = 500 };
    pthread_mutex_lock(&lock);
    const struct block *block = block_at(address, 0);
    if (block && start) *start = block->start;
    if (block && size) *size = block->size;
    pthread_mutex_unlock(&lock);
    return block ? SUCCESS : NOT_FOUND;
}

static int pointer_attribute(void *answer, int which, const char *address) {
    enum { CONTEXT = 1, MEMORY_TYPE = 2, DEVICE = 9, HOST_MEMORY = 1, DEVICE_MEMORY = 2 };
    if (address_range(NULL, NULL, address)) {
        if (is_on_device(address)) doubt("it refused an address that a pool of memory would have held");
        return INVALID_VALUE;
    }
    if (which == CONTEXT) return *(void **)answer = &the_context, SUCCESS;
    if (which == MEMORY_TYPE) return *(int *)answer = is_on_device(address) ? DEVICE_MEMORY : HOST_MEMORY, SUCCESS;
    if (which == DEVICE) return *(int *)answer = 0, SUCCESS;
    return doubt("it lacks attribute %d of a pointer", which), NOT_SUPPORTED;
}

const struct entry MEMORY_ENTRIES[] = {
    {"cuMemAlloc_v2", allocate},
    {"cuMemAlloc?(FromPool)Async", allocate_any},
    {"cuMemPoolGetAttribute", pool_attribute},
    {"cuDeviceGetDefaultMemPool cuMemPoolCreate", the_pool},
    {"cuMemPool@(SetAttribute|SetAccess|TrimTo|Destroy)", succeed},
    {"cudaMalloc", runtime_allocate},
    {"cuMemHostAlloc cuMemAllocHost_v2 cudaHostAlloc cudaMallocHost", allocate_pinned},
    {"cuMem@(Free_v2|FreeAsync|FreeHost|AddressFree)", release},
    {"cudaFree?(Host)", runtime_release},
    {"cu?(da)MemGetInfo?(_v2)", memory_info},
    {"cuMemGetAllocationGranularity", granularity},
    {"cuMemAddressReserve", reserve},
    {"cuMemCreate", create_backing},
    {"cuMemRelease", destroy},
    {"cuMem@(Map|Unmap|SetAccess|HostRegister_v2|HostUnregister)", succeed},
    {"cuMemcpyHtoD?(Async)_v2", host_to_device},
    {"cuMemcpyDtoH?(Async)_v2", device_to_host},
    {"cuMemcpyDtoD?(Async)_v2", device_to_device},
    {"cuMemcpy?(Async)", either_way},
    {"cudaMemcpy?(Async)", runtime_copy},
    {"cuMemsetD8@(_v2|Async)", set_bytes},
    {"cuMemsetD32@(_v2|Async)", set_words},
    {"cudaMemset?(Async)", runtime_set},
    {"cuMemGetAddressRange_v2", address_range},
    {"cuPointerGetAttribute", pointer_attribute},
    {0},
};
