"""Converted to TensorFlow Lite, and run by its interpreter."""

from fuzzcrash.case.config import Mode
from fuzzcrash.case.sides.side import Side

SIDE = Side(
    """function = tf.function(lambda *x: tf.nest.flatten(run(*x))[0], autograph=False).get_concrete_function(*inputs)
model = tf.lite.Interpreter(model_content=tf.lite.TFLiteConverter.from_concrete_functions([function]).convert())
model.allocate_tensors()
for place, value in zip(model.get_input_details(), inputs):
    model.set_tensor(place["index"], np.asarray(value))
model.invoke()
actual = model.get_tensor(model.get_output_details()[0]["index"])""",
    mode=Mode.GRAPH,
    converts=True,
    needs="tf.lite.Interpreter, tf.lite.TFLiteConverter",
    advice="Give a --python whose TensorFlow still holds tf.lite.",
    first_output_only=True,
    timeout=10.0,
    share=3,
    cost=100,
    position=6,
)
