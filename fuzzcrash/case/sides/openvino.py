"""Converted by OpenVINO, and inferred on the CPU."""

from fuzzcrash.case.config import Mode
from fuzzcrash.case.sides.side import Compiler, Side

_IMPORT = """import sys
sys.modules["openvino_telemetry"] = None  # OpenVINO then sends no usage data
import openvino as ov"""

# The inputs are copied, because a tensor's own array is read-only and OpenVINO refuses such a scalar.
# Its outputs come in an order of its own, so they are taken by name.
_INFER = """results = model([np.array(x) for x in inputs])
actual = [results[output.name] for output in function.get_concrete_function().outputs]"""

SIDE = Side(
    f"""{_IMPORT}
signature = [tf.TensorSpec(x.shape, x.dtype) for x in inputs]
function = tf.function(lambda *x: tf.nest.flatten(run(*x), expand_composites=True), signature, autograph=False)
model = ov.Core().compile_model(ov.convert_model(function), "CPU", {{"INFERENCE_PRECISION_HINT": "f32"}})
{_INFER}""",
    again=_INFER,
    programs=Compiler(),
    mode=Mode.GRAPH,
    converts=True,
    needs=f"{_IMPORT}\nov.convert_model",
    advice="Install openvino 2023.1 or newer in the target, or `pip install 'fuzzcrash[openvino]'`.",
    finest_float="float32",
    # Its CPU plugin computes 64-bit integers in 32 bits, and strings need an extension.
    holds=lambda item: not isinstance(item, bytes) and (not isinstance(item, int) or abs(item) < 2**31),
    timeout=10.0,
    share=3,
    cost=100,
    position=5,
)
