/* The dry driver: a stand-in for CUDA's libraries with no device behind it. The host side of every GPU kernel runs on
 * it, and the device side is skipped.
 *
 * The declarations are our own. Each number is part of CUDA's public interface, and is the same in CUDA 11 and 12. */
#ifndef FUZZCRASH_DRY_H
#define FUZZCRASH_DRY_H
#define _GNU_SOURCE
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

/* The driver and the runtime use the same numbers for these. */
enum {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    INVALID_CONFIGURATION = 9,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_HANDLE = 400,
    ILLEGAL_ADDRESS = 700,
    NOT_SUPPORTED = 801,
    UNKNOWN_ERROR = 999,
};

/* An entry point. `names` holds shell patterns with spaces between them, and a table ends with an empty row. */
struct entry {
    const char *names;
    void *function;
};
extern const struct entry DEVICE_ENTRIES[], MEMORY_ENTRIES[], KERNEL_ENTRIES[], LAUNCH_ENTRIES[];
extern const struct entry CUDNN_ENTRIES[], MATH_ENTRIES[];

/* lookup.c */
extern int cuda_major, cudnn_major; /* As the names of the libraries that were asked for tell. */
int matches(const char *patterns, const char *name);
void *real_symbol(void *library, const char *name);
void *open_real(const char *name);
/* Write a line to standard error, where the sandbox reads it. */
void say(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* Log a doubt: the driver has answered as a real one might not have, so a crash that follows proves nothing. */
void doubt(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Entry points that many libraries share. `succeed` serves any that has no output on the host. */
long succeed(void);
long run_on_device(void); /* Like a launch, it may change any block. */
void *new_handle(void);
long create(void **handle);
long destroy(void *handle);

/* Entry points that answer with the size of a workspace, through their argument at one position. */
#define TWELVE_ARGUMENTS(p) \
    void *p##0, void *p##1, void *p##2, void *p##3, void *p##4, void *p##5, void *p##6, void *p##7, void *p##8, \
    void *p##9, void *p##10, void *p##11
#define ANSWER(type, position) \
    static long type##_at_##position(TWELVE_ARGUMENTS(a), void *a12, void *a13, void *a14) { \
        return *(type *)a##position = WORKSPACE, SUCCESS; \
    }
enum { WORKSPACE = 256 };

/* device.c */
extern char the_context;
enum { MOST_THREADS = 1024, THREADS_OF_A_PROCESSOR = 2048, BLOCKS_OF_A_PROCESSOR = 32 };
/* Bytes of shared memory: a block's default limit, its highest limit, what the system adds to each block, and a
 * processor's total. */
enum { SHARED_UNASKED = 48 << 10, SHARED_ON_REQUEST = 163 << 10, SHARED_RESERVED = 1 << 10, SHARED_OF_A_PROCESSOR = 164 << 10 };

/* kernels.c */
struct kernel {
    const void *host;
    const char *name;
    int most_shared, carveout;
    struct kernel *next; /* In its module, or among the runtime's kernels of the same hash. */
};
/* The runtime knows a kernel by the address of its host function. The driver's handle is a pointer to the struct. */
struct kernel *kernel_of(const void *host);

/* launch.c */
extern long launches;
void read_faults_to_inject(void);
/* The error that every call gives once the context is lost, or SUCCESS. Waiting shows a late one too. */
int context_error(void);
int wait_for_device(void);
/* Keep an error for cudaGetLastError. */
int runtime(int error);

/* memory.c */
extern size_t memory_size;
void read_memory_settings(void);

/* cudnn.c */
int cudnn_unsupported(void);
void *real_cudnn_entry(const char *name);

#pragma GCC visibility pop
#endif
