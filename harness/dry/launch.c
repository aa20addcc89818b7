/* Kernels are checked as the real driver checks them, and are not run. For tests, one can be made to fault. */
#include "dry.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct sizes {
    unsigned x, y, z;
};
enum { MOST_THREADS = 1024, THREADS_OF_A_PROCESSOR = 2048, BLOCKS_OF_A_PROCESSOR = 32, MOST_SHARED = 163 << 10 };

long launches;
static __thread int last_error;
static int lost_with, late_error;
static const char *sticky_kernel, *late_kernel, *lost_once_there_is;

static const char *injected(const char *kind) {
    const char *wish = getenv("FUZZCRASH_DRY_FAULT");
    return wish && !strncmp(wish, kind, strlen(kind)) ? strdup(wish + strlen(kind)) : NULL;
}

void read_faults_to_inject(void) {
    sticky_kernel = injected("sticky:"), late_kernel = injected("late:"), lost_once_there_is = injected("lost:");
}

int context_error(void) {
    if (lost_once_there_is && !access(lost_once_there_is, F_OK)) lost_with = UNKNOWN_ERROR;
    return lost_with;
}

int wait_for_device(void) {
    if (late_error) lost_with = late_error;
    return context_error();
}

int runtime(int error) { return error ? last_error = error : SUCCESS; }
static int peek_at_last_error(void) { return last_error ? last_error : lost_with; }

static int take_last_error(void) {
    const int error = peek_at_last_error();
    last_error = SUCCESS;
    return error;
}

/* The runtime knows a kernel by the address of its host function. In the driver, its handle is its name. */
static struct kernel {
    const void *host;
    const char *name;
} *kernels;
static size_t kernel_count;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void register_kernel(void *module, const void *host, char *device, const char *name) {
    pthread_mutex_lock(&lock);
    if (!(kernel_count & (kernel_count - 1))) kernels = realloc(kernels, (2 * kernel_count + 1) * sizeof *kernels);
    kernels[kernel_count++] = (struct kernel){host, name};
    pthread_mutex_unlock(&lock);
}

static const char *name_of(const void *host) {
    const char *name = "";
    if (!sticky_kernel && !late_kernel) return name; /* Nothing else reads a name. */
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < kernel_count; i++)
        if (kernels[i].host == host) name = kernels[i].name;
    pthread_mutex_unlock(&lock);
    return name;
}

static int fits(struct sizes grid, struct sizes block) {
    const int grid_fits = grid.x && grid.y && grid.z && grid.x <= INT32_MAX && grid.y <= 65535 && grid.z <= 65535;
    const int block_fits = block.x && block.y && block.z && block.x <= MOST_THREADS && block.y <= MOST_THREADS && block.z <= 64;
    return grid_fits && block_fits && block.x * block.y * block.z <= MOST_THREADS;
}

static int launch(const char *name, struct sizes grid, struct sizes block, size_t shared, int if_it_does_not_fit) {
    if (context_error()) return context_error();
    if (!fits(grid, block)) return if_it_does_not_fit;
    if (shared > MOST_SHARED) return INVALID_VALUE;
    __atomic_add_fetch(&launches, 1, __ATOMIC_RELAXED);
    if (late_kernel && matches(late_kernel, name)) late_error = ILLEGAL_ADDRESS;
    if (sticky_kernel && matches(sticky_kernel, name)) lost_with = ILLEGAL_ADDRESS;
    return lost_with;
}

static int driver_launch(const char *name, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y,
                         unsigned block_z, unsigned shared) {
    return launch(name, (struct sizes){x, y, z}, (struct sizes){block_x, block_y, block_z}, shared, INVALID_VALUE);
}

static int runtime_launch(const void *host, struct sizes grid, struct sizes block, void **arguments, size_t shared) {
    return runtime(launch(name_of(host), grid, block, shared, INVALID_CONFIGURATION));
}

struct driver_configuration {
    struct sizes grid, block;
    unsigned shared;
};
static __thread struct configuration {
    struct sizes grid, block;
    size_t shared;
    void *stream;
} pushed;

static int driver_launch_with(const struct driver_configuration *with, const char *name) {
    return launch(name, with->grid, with->block, with->shared, INVALID_VALUE);
}

static int runtime_launch_with(const struct configuration *with, const void *host) {
    return runtime_launch(host, with->grid, with->block, NULL, with->shared);
}

static int push(struct sizes grid, struct sizes block, size_t shared, void *stream) {
    return pushed = (struct configuration){grid, block, shared, stream}, SUCCESS;
}

static int pop(struct sizes *grid, struct sizes *block, size_t *shared, void **stream) {
    return *grid = pushed.grid, *block = pushed.block, *shared = pushed.shared, *stream = pushed.stream, SUCCESS;
}

static int function_in_module(const char **function, void *module, const char *name) { return *function = strdup(name), SUCCESS; }
static int function_of_host(const char **function, const void *host) { return *function = name_of(host), SUCCESS; }

enum { REGISTERS = 32, ARCHITECTURE = 80 };

static int function_attribute(int *value, unsigned which) {
    static const int VALUES[] = {[0] = MOST_THREADS, [4] = REGISTERS, [5] = ARCHITECTURE, [6] = ARCHITECTURE, [8] = 48 << 10};
    return *value = which < sizeof VALUES / sizeof *VALUES ? VALUES[which] : 0, SUCCESS;
}

/* cudaFuncAttributes as far as CUDA 11 has it. */
struct function_attributes {
    size_t shared, constant, local;
    int threads, registers, ptx, binary, cache_mode, most_shared, carveout;
};
enum { FUNCTION_ATTRIBUTES_OF_CUDA_12 = 144 };

static int function_attributes(struct function_attributes *into) {
    if (cuda_major > 11) memset(into, 0, FUNCTION_ATTRIBUTES_OF_CUDA_12);
    *into = (struct function_attributes){0, 0, 0, MOST_THREADS, REGISTERS, ARCHITECTURE, ARCHITECTURE, 0, 48 << 10, -1};
    return SUCCESS;
}

static int occupancy(int *blocks, const void *function, int threads) {
    if (threads <= 0) return INVALID_VALUE;
    const int by_threads = threads > MOST_THREADS ? 0 : THREADS_OF_A_PROCESSOR / ((threads + 31) / 32 * 32);
    return *blocks = by_threads < BLOCKS_OF_A_PROCESSOR ? by_threads : BLOCKS_OF_A_PROCESSOR, SUCCESS;
}

static int runtime_occupancy(int *blocks, const void *host, int threads) { return runtime(occupancy(blocks, host, threads)); }

const struct entry LAUNCH_ENTRIES[] = {
    {"cuLaunchKernel", driver_launch},
    {"cuLaunchKernelEx", driver_launch_with},
    {"cudaLaunchKernel", runtime_launch},
    {"cudaLaunchKernelExC", runtime_launch_with},
    {"__cudaPushCallConfiguration", push},
    {"__cudaPopCallConfiguration", pop},
    {"cudaGetLastError", take_last_error},
    {"cudaPeekAtLastError", peek_at_last_error},
    {"__cudaRegisterFatBinary", new_handle},
    {"__cudaRegisterFunction", register_kernel},
    {"__cudaRegister@(FatBinaryEnd|Var) __cudaUnregisterFatBinary cu?(da)FuncSet@(Attribute|CacheConfig)", succeed},
    {"cuModuleLoad@(Data|DataEx|FatBinary)", create},
    {"cuModuleUnload", destroy},
    {"cuModuleGetFunction", function_in_module},
    {"cudaGetFuncBySymbol", function_of_host},
    {"cuFuncGetAttribute", function_attribute},
    {"cudaFuncGetAttributes", function_attributes},
    {"cuOccupancyMaxActiveBlocksPerMultiprocessor?(WithFlags)", occupancy},
    {"cudaOccupancyMaxActiveBlocksPerMultiprocessor?(WithFlags)", runtime_occupancy},
    {0},
};
