"""Converted to TensorFlow Lite, and run by its interpreter."""

from fuzzcrash.case.config import Mode
from fuzzcrash.case.sides.side import Compiler, Side

CONVERTER = """function = tf.function(lambda *x: tf.nest.flatten(run(*x), expand_composites=True), autograph=False)
converter = tf.lite.TFLiteConverter.from_concrete_functions([function.get_concrete_function(*inputs)])"""
LOAD = """model = tf.lite.Interpreter(model_content=converter.convert())
model.allocate_tensors()"""
INVOKE = """for place, value in zip(model.get_input_details(), inputs):
    model.set_tensor(place["index"], np.asarray(value))
model.invoke()
actual = [model.get_tensor(place["index"]) for place in model.get_output_details()]"""

SIDE = Side(
    "\n".join([CONVERTER, LOAD, INVOKE]),
    again=INVOKE,
    programs=Compiler(rewrites="of_tflite"),
    companions=("quantized",),
    mode=Mode.GRAPH,
    converts=True,
    needs="tf.lite.Interpreter, tf.lite.TFLiteConverter",
    advice="Give a --python whose TensorFlow still holds tf.lite.",
    timeout=10.0,
    share=3,
    cost=100,
    position=6,
)
