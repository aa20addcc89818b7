"""What each class of finding means, for a reader who has no manual at hand."""

from fuzzcrash.triage.finding.identity import Category

DESCRIPTIONS = {
    Category.HANG: "A call on a small input did not end.",
    Category.OUT_OF_MEMORY: "The process died for want of memory.",
    Category.GPU_FAULT: "A call caused a CUDA error after which the GPU's context is lost.",
    Category.USE_AFTER_FREE: "A call used a block of memory after it was freed.",
    Category.OUT_OF_BOUNDS_WRITE: "A call wrote outside the bounds of a block of memory.",
    Category.OUT_OF_BOUNDS_READ: "A call read outside the bounds of a block of memory.",
    Category.STACK_OVERFLOW: "A call ran out of stack.",
    Category.HEAP_CORRUPTION: "The C library's allocator found the heap damaged, or faulted on it.",
    Category.NULL_DEREFERENCE: "A call used a null pointer, or an address close to it.",
    Category.WILD_ADDRESS: "A call read, wrote or jumped to an address that it may not use.",
    Category.DIVISION_FAULT: "An integer division by zero, or one that overflowed, killed the process.",
    Category.FAILED_CHECK: "A CHECK or an assertion killed the process, where the call should raise an exception.",
    Category.UNCAUGHT_EXCEPTION: "A C++ exception that nothing caught killed the process.",
    Category.EXIT: "A call made the process exit.",
    Category.ABORT: "A call killed the process in a way that no other class describes.",
    Category.ABI_MISMATCH: "An op library was built against a different TensorFlow.",
    Category.WRONG_SHAPE: "Two ways to run one call gave outputs that differ in number, shape or dtype.",
    Category.WRONG_VALUES: "Two ways to run one call gave values that differ by more than rounding explains.",
    Category.UNINITIALISED: "An output holds memory that the call never wrote.",
    Category.NON_FINITE: "Two ways to run one call disagree where a NaN, an infinity or a denormal is involved.",
    Category.UNDEFINED: "Two ways to run one call disagree on an input for which the answer is not defined.",
    Category.ONE_RAISES: "One way to run a call raised an exception, and another returned an answer.",
    Category.INTERNAL_ERROR: "A compiler failed on a valid program with an error of its own, which states no limit.",
}
