"""Read a failed outcome: which op was running, the class of the fault, and where it lies."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from fuzzcrash.case.config import Allocator
from fuzzcrash.case.model import Case
from fuzzcrash.harness.tf.gpu import ILLEGAL_ADDRESS, UNNAMED_FAULT
from fuzzcrash.native.symbols import name_frames
from fuzzcrash.sandbox.outcome import Ending, Outcome
from fuzzcrash.triage.diagnose import wheel_libraries, wild_size
from fuzzcrash.triage.diagnose.crash_log import Fault, parse, without_the_models_output
from fuzzcrash.triage.diagnose.safe_parsers import in_a_safe_parser
from fuzzcrash.triage.diagnose.severity import Failure, classify
from fuzzcrash.triage.finding.identity import MEMORY_ERRORS, Category, Identity, Kind, Severity, Signature

_SYSTEM_LIBRARY = re.compile(r"lib(c|m|stdc\+\+|gcc_s|pthread)[.-]|ld-|shim\.so|dry_driver\.")
# Code that every kernel calls, and that fails only because its caller did not check something.
_COMMON = re.compile(
    r"(std|absl|Eigen|google|__gnu_cxx|llvm|ml_dtypes|tsl|ducc0|dnnl|gemmlowp|icu\w*)::|stream_executor::|cub::|dnnl_|mkldnn|_*(mem|str)[a-z]{3}|__|\?$"
    r"|xla::(Shape|XlaBuilder|Literal|MutableLiteral|LayoutUtil|primitive_util|[A-Z]\w+$|internal|operator)"
    r"|tensorflow::(internal|gtl|core|strings|errors|port|thread|Tensor(Shape\w*|Buffer|Reference)?::|PartialTensorShape"
    r"|Op(KernelContext|KernelConstruction|InputList|OutputList)::|XlaOpKernelContext::|Get(Tensor|Filter)\w*Dim|Shard|Variant::"
    r"|BCast|TypedAllocator|Buffer::|\w*Allocator::|ShapeFromFormat|TensorShapeTo|MklDnn|TFShapeTo|CalculateTFStrides"
    r"|PrepareToUpdateVariable|EnsureSparseVariableAccess|GetInputTensorFromVariable|GetResourceFromContext"
    r"|GetGpu\w*LaunchConfig|GpuLaunchKernel"
    r"|LookupResource|HandleFromInput|CheckNotInComputeAsync|AttachDef"
    r"|sparse::|shape_inference::InferenceContext::|batch_util::|tensor::|ConstantFolding::|MakeShape|Conv\w+Dimensions)"
)
# From here up, the stack is the same for every op.
_RUNTIME = re.compile(
    r"tensorflow(::(ThreadPoolDevice|Device::|\w*Executor\w*::|\w*FunctionLibraryRuntime\w*::|KernelAndDevice|Eager"
    r"|XlaCompilationDevice|ShapeRefiner|grappler::SymbolicShapeRefiner|CreateOpKernel|kernel_factory|register_\w+$|OpKernel::)|$)"
    r"|TFE?_|_?Py|pybind11"
)
# Iterating a dataset runs these, whichever dataset op is at fault.
_PLUMBING = ("IteratorGetNext", "IteratorGetNextSync", "MakeIterator", "DeleteIterator", "TakeDataset")
_POOL = "the pooling allocator"


def title(identity: Identity, signal: str | None, evidence: str) -> str:
    words = {Category.HANG: "Hang", Category.OUT_OF_MEMORY: "Out of memory", Category.GPU_FAULT: "CUDA fault"}
    return f"{words.get(identity.category, signal or 'Exit')} in {identity.op or identity.api}: {evidence}"


@dataclass(frozen=True)
class Observation:
    """One failure of one run, which is not yet confirmed."""

    identity: Identity
    signal: str | None
    evidence: str
    fault: Fault
    log: str
    has_a_wild_size: bool = False
    """It died as it asked for a size that no argument explains."""

    @property
    def title(self) -> str:
        return title(self.identity, self.signal, self.evidence)


def culprit(fault: Fault) -> str:
    """The innermost function that is neither common code nor the runtime, or "" if the stack shows none."""
    for function, library in fault.frames:
        if _SYSTEM_LIBRARY.match(library) or _COMMON.match(function):
            continue
        if fault.guessed and not function.endswith("::Compute"):
            continue
        return "" if _RUNTIME.match(function) or "python3" in library or library == "python" else function
    return ""


def fails_alike(whole: Observation, seen: Observation | None) -> bool:
    """Whether one call fails as a whole script or model does. Their signatures may differ in place."""
    if seen and seen.has_a_wild_size and whole.identity.kind is Kind.OOM:
        return True  # Only a single call has arguments to judge the size by.
    if seen is None or seen.identity.fault != whole.identity.fault:
        return False
    # Damage that is noticed late has the stack of whoever noticed it.
    late = whole.fault.found_late or Category.HEAP_CORRUPTION in (whole.identity.category, seen.identity.category)
    anywhere = bool(late) or whole.identity.kind is not Kind.CRASH
    # A script that has set signal handlers of its own leaves no stack.
    same_place = not whole.fault.frames or culprit(seen.fault) == culprit(whole.fault)
    return anywhere or (seen.fault.site == whole.fault.site and same_place)


def _attribute(case: Case | None, fault: Fault, ops: Mapping[str, str]) -> tuple[str, str | None]:
    """The API and the op that were running. Building an argument runs ops too, and one of those may be the one."""
    running = ops.get(fault.python_function)
    if case is None:
        return f"tf.raw_ops.{running}" if running else "script", running
    main = case.calls[case.main].api
    if case.runs_a_model:
        return main, None  # `model_fault` finds the op, by experiment.
    own = main.rpartition(".")[2]
    is_op = own in ops.values() and main.count(".") == (2 if ".raw_ops." in main else 1)
    if named := next((api for api in case.apis() if running and api.endswith(f".{running}")), None):
        return named, running
    if running is None or running in _PLUMBING or (is_op and case.calls[-1].api == "iterate"):
        return main, own if is_op else None
    return f"tf.raw_ops.{running}" if is_op else main, running


def _is_parsing_safely(case: Case | None, fault: Fault, ops: Mapping[str, str]) -> bool:
    api, op = _attribute(case, fault, ops)
    return in_a_safe_parser([api, op or ""] if api.startswith("tf.") else [], fault)


def diagnose(outcome: Outcome, case: Case | None, ops: Mapping[str, str], trust_block: bool = True) -> Observation:
    """`ops` gives each op by the name of its Python function. `case` is None for a script."""
    log = without_the_models_output(outcome.text) if case and case.runs_a_model else outcome.text
    log = name_frames(log + wheel_libraries.notes(log))
    fault = parse(log)
    fault = fault if trust_block else replace(fault, block=None)
    # A size that no argument asks for is the symptom of another fault, so that death is classed as any crash is.
    unasked = wild_size.evidence(outcome, case)
    ending = Ending.CRASHED if unasked else outcome.ending
    is_promised = ending is Ending.OUT_OF_MEMORY and _is_parsing_safely(case, fault, ops)
    rule = classify(Failure(ending, outcome.signal, fault, is_promised))
    # A fault on the device shows later, in whichever op comes next.
    is_late = rule.category is Category.GPU_FAULT
    api, op = _attribute(case, replace(fault, python_function="") if is_late and case else fault, ops)
    # Where the damage was only noticed, or nothing faulted, the stack says nothing about the cause.
    blind = fault.found_late or rule.category in (Category.HEAP_CORRUPTION, Category.HANG, Category.OUT_OF_MEMORY)
    where = ("" if blind else culprit(fault)) or op or api
    if rule.category is Category.STACK_OVERFLOW:
        # The stack ends anywhere in a cycle of calls, so the cycle is named by its most frequent member.
        names = sorted(frame.function for frame in fault.frames if not _COMMON.match(frame.function))
        where = max(names, key=names.count, default=where)
    if is_late:
        where = op or api
    if case and case.config.allocator is Allocator.POOLED and rule.category in MEMORY_ERRORS:
        where = _POOL  # Each kernel that fills the tiny block faults in its own code, and one fix mends them all.
    if case and case.runs_a_model:
        where += " through a model"  # It must not hide behind the same bug of the bare op, which says less.
    kind = {Ending.HUNG: Kind.HANG, Ending.OUT_OF_MEMORY: Kind.OOM}.get(ending, Kind.CRASH)
    # Whether a fault is named depends on which thread sees it first, and most are illegal addresses.
    error = ILLEGAL_ADDRESS if fault.words == UNNAMED_FAULT else fault.words
    signature = Signature.of_death(rule.category, where, fault.site, error)
    condition = fault.words if rule.category is Category.FAILED_CHECK else ""
    evidence = (unasked or rule.evidence(fault)) + (f" (under {case.side})" if case and case.side else "")
    identity = Identity(kind, api, op, signature, rule.category, rule.severity, condition)
    return Observation(identity, outcome.signal, evidence, fault, log, bool(unasked))


def only_ran_out_of_memory(outcome: Outcome, case: Case | None, ops: Mapping[str, str]) -> bool:
    """Whether a death is an ordinary want of memory, which shows no fault."""
    return outcome.ending is Ending.OUT_OF_MEMORY and diagnose(outcome, case, ops).identity.severity is Severity.NONE
