/* Notice when a kernel is built or run, by replacing the constructors that TensorFlow calls just before. Only the calls
 * to malloc that follow get guard pages. Guarding every allocation of the process would be far too slow. */
#include "guard.h"

#include <dlfcn.h>
#include <link.h>
#include <stdlib.h>

enum { ALLOCATIONS_OF_A_CONSTRUCTOR = 24, ALLOCATIONS_OF_A_RUN = 200 };

#define NEW_KERNEL "_ZN10tensorflow8OpKernelC2EPNS_20OpKernelConstructionE"
#define NEW_CONTEXT "_ZN10tensorflow15OpKernelContextC1EPNS0_6ParamsE"
#define NEW_CONTEXT_WITH_OUTPUTS "_ZN10tensorflow15OpKernelContextC1EPNS0_6ParamsEi"
#define END_CONTEXT "_ZN10tensorflow15OpKernelContextD1Ev"

struct lookup {
    uintptr_t address;
    const char *path;
};

static int find_library(struct dl_phdr_info *library, size_t size, void *given) {
    struct lookup *lookup = given;
    (void)size;
    for (int i = 0; i < library->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &library->dlpi_phdr[i];
        if (segment->p_type == PT_LOAD && lookup->address - library->dlpi_addr - segment->p_vaddr < segment->p_memsz)
            lookup->path = library->dlpi_name;
    }
    return lookup->path != NULL;
}

/* The path of the library that holds an address. dladdr would also search its symbols, for milliseconds in each child. */
static const char *library_at(void *address) {
    struct lookup lookup = {(uintptr_t)address, NULL};
    dl_iterate_phdr(find_library, &lookup);
    return lookup.path;
}

/* TensorFlow's own function. Python loads its libraries privately, so it is looked up from the library of the caller.
 * Where one constructor jumps to another, the caller seems to be the shim, and the library of the last one is used. */
static void *original(const char *name, void *caller) {
    static void *library;
    const char *path = library_at(caller);
    if (path && path != library_at(library_at)) library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    void *found = library ? dlsym(library, name) : NULL;
    if (!found) found = dlsym(RTLD_NEXT, name);
    if (!found) {
        say("no library has %s", name);
        abort();
    }
    return found;
}

#define CALL_ORIGINAL(own, name, ...)                            \
    static __typeof__(own) *real;                                \
    if (!real) real = original(name, __builtin_return_address(0)); \
    real(__VA_ARGS__)

static void guard_the_next(int allocations) {
    if (guard_mode == EXACT || guard_mode == UNDERFLOW || reads_excused) heap_allowance = allocations;
}

void new_kernel(void *kernel, void *construction) __asm__(NEW_KERNEL);
void new_context(void *context, void *parameters) __asm__(NEW_CONTEXT);
void new_context_with_outputs(void *context, void *parameters, int outputs) __asm__(NEW_CONTEXT_WITH_OUTPUTS);
void end_context(void *context) __asm__(END_CONTEXT);

/* The constructor of the kernel's own class comes next, and reads its list attributes into vectors. */
void new_kernel(void *kernel, void *construction) {
    CALL_ORIGINAL(new_kernel, NEW_KERNEL, kernel, construction);
    guard_the_next(ALLOCATIONS_OF_A_CONSTRUCTOR);
}

void new_context(void *context, void *parameters) {
    CALL_ORIGINAL(new_context, NEW_CONTEXT, context, parameters);
    step_next_kernel();
    guard_the_next(ALLOCATIONS_OF_A_RUN);
}

void new_context_with_outputs(void *context, void *parameters, int outputs) {
    CALL_ORIGINAL(new_context_with_outputs, NEW_CONTEXT_WITH_OUTPUTS, context, parameters, outputs);
    step_next_kernel();
    guard_the_next(ALLOCATIONS_OF_A_RUN);
}

void end_context(void *context) {
    heap_allowance = 0;
    CALL_ORIGINAL(end_context, END_CONTEXT, context);
}
