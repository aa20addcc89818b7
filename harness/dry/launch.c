/* A launch is checked as the real driver checks it, and its kernel is not run. For tests, a launch can be made to
 * fault. */
#include "dry.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct sizes {
    unsigned x, y, z;
};

long launches;
static __thread int last_error;
static int lost_with, late_error;
static const char *sticky_kernel, *late_kernel, *lost_once_there_is;
static size_t shared_of_the_device = SHARED_ON_REQUEST;

static const char *injected(const char *kind) {
    const char *wish = getenv("FUZZCRASH_DRY_FAULT");
    return wish && !strncmp(wish, kind, strlen(kind)) ? strdup(wish + strlen(kind)) : NULL;
}

void read_faults_to_inject(void) {
    sticky_kernel = injected("sticky:"), late_kernel = injected("late:"), lost_once_there_is = injected("lost:");
    const char *shared = injected("shared:");
    if (shared) shared_of_the_device = strtoul(shared, NULL, 10);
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

static int fits(struct sizes grid, struct sizes block) {
    const int grid_fits = grid.x && grid.y && grid.z && grid.x <= INT32_MAX && grid.y <= 65535 && grid.z <= 65535;
    const int block_fits = block.x && block.y && block.z && block.x <= MOST_THREADS && block.y <= MOST_THREADS && block.z <= 64;
    return grid_fits && block_fits && block.x * block.y * block.z <= MOST_THREADS;
}

static int launch(const struct kernel *kernel, struct sizes grid, struct sizes block, size_t shared, int if_it_does_not_fit) {
    if (context_error()) return context_error();
    if (!kernel) return INVALID_HANDLE;
    if (!fits(grid, block)) return if_it_does_not_fit;
    if (shared > (size_t)kernel->most_shared || shared > shared_of_the_device) return INVALID_VALUE;
    __atomic_add_fetch(&launches, 1, __ATOMIC_RELAXED);
    if (late_kernel && matches(late_kernel, kernel->name)) late_error = ILLEGAL_ADDRESS;
    if (sticky_kernel && matches(sticky_kernel, kernel->name)) lost_with = ILLEGAL_ADDRESS;
    return lost_with;
}

static int driver_launch(const struct kernel *kernel, unsigned x, unsigned y, unsigned z, unsigned block_x,
                         unsigned block_y, unsigned block_z, unsigned shared) {
    return launch(kernel, (struct sizes){x, y, z}, (struct sizes){block_x, block_y, block_z}, shared, INVALID_VALUE);
}

static int runtime_launch(const void *host, struct sizes grid, struct sizes block, void **arguments, size_t shared) {
    return runtime(launch(kernel_of(host), grid, block, shared, INVALID_CONFIGURATION));
}

struct launch_attributes {
    const struct {
        int which, padding, value[16];
    } *items;
    unsigned count;
};
struct driver_configuration {
    struct sizes grid, block;
    unsigned shared;
    void *stream;
    struct launch_attributes attributes;
};
static __thread struct configuration {
    struct sizes grid, block;
    size_t shared;
    void *stream;
    struct launch_attributes attributes;
} pushed;

/* These two attributes put limits of their own on a grid, which are not modelled. */
static void doubt_further_limits(struct launch_attributes attributes) {
    enum { COOPERATIVE = 2, CLUSTER_DIMENSION = 4 };
    for (unsigned i = 0; i < attributes.count; i++) {
        const int which = attributes.items[i].which;
        if ((which == COOPERATIVE || which == CLUSTER_DIMENSION) && attributes.items[i].value[0])
            doubt("it lacks the limits of a %s launch", which == COOPERATIVE ? "cooperative" : "clustered");
    }
}

static int driver_launch_with(const struct driver_configuration *with, const struct kernel *kernel) {
    doubt_further_limits(with->attributes);
    return launch(kernel, with->grid, with->block, with->shared, INVALID_VALUE);
}

static int runtime_launch_with(const struct configuration *with, const void *host) {
    doubt_further_limits(with->attributes);
    return runtime_launch(host, with->grid, with->block, NULL, with->shared);
}

static int push(struct sizes grid, struct sizes block, size_t shared, void *stream) {
    return pushed = (struct configuration){grid, block, shared, stream}, SUCCESS;
}

static int pop(struct sizes *grid, struct sizes *block, size_t *shared, void **stream) {
    return *grid = pushed.grid, *block = pushed.block, *shared = pushed.shared, *stream = pushed.stream, SUCCESS;
}

const struct entry LAUNCH_ENTRIES[] = {
    {"cuLaunchKernel", driver_launch},
    {"cuLaunchKernelEx", driver_launch_with},
    {"cudaLaunchKernel", runtime_launch},
    {"cudaLaunchKernelExC", runtime_launch_with},
    {"__cudaPushCallConfiguration", push},
    {"__cudaPopCallConfiguration", pop},
    {"cudaGetLastError", take_last_error},
    {"cudaPeekAtLastError", peek_at_last_error},
    {0},
};
