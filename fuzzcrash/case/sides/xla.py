"""A function that XLA compiles for the CPU."""

from fuzzcrash.case.config import Mode
from fuzzcrash.case.sides.side import Compiler, Included, Side

_FUNCTION = "tf.function(run, autograph=False, jit_compile=True)"
# Most of a compile is LLVM and the fusion emitters. Without them it takes a third of the time, and all HLO passes run.
_QUICKLY = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters"
)


def _with_flags(flags: str) -> str:
    return f'os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + {" " + flags!a}'


SIDE = Side(
    f"actual = {_FUNCTION}(*inputs)",
    first=f"function = {_FUNCTION}\nactual = function(*inputs)",
    again="actual = function(*inputs)",
    programs=Compiler(
        passes=f"from fuzzcrash_harness.tf import rewrites\npasses = rewrites.passes_of_xla({_FUNCTION}, inputs)",
        without=lambda names: _with_flags(f"--xla_disable_hlo_passes={','.join(names)}"),
        switch="XLA_FLAGS=--xla_disable_hlo_passes={}",
        quickly=(_with_flags(f"{_QUICKLY} --xla_cpu_parallel_codegen_split_count=1"), _with_flags(_QUICKLY)),
        rewrites="of_xla",
        listing=f'{_FUNCTION}.experimental_get_compiler_ir(*inputs)(stage="hlo")',
    ),
    mode=Mode.XLA,
    needs="tf.function(lambda x: x + 1, autograph=False, jit_compile=True)(tf.ones(1))",
    advice="It needs TensorFlow 2.5 or newer.",
    converts=True,
    included=Included.BY_DEFAULT,
    rechecks_unasked=True,
    share=3,
    cost=100,
    position=3,
)
