"""Converted to TensorFlow Lite with its floats quantized to 8 bits, and interpreted. The answers are not compared."""

from fuzzcrash.case.sides import tflite

_QUANTIZE = """converter.optimizations = [tf.lite.Optimize.DEFAULT]
converter.representative_dataset = lambda: [[np.asarray(x) for x in inputs]]"""

SIDE = tflite.SIDE._replace(
    code="\n".join([tflite.CONVERTER, _QUANTIZE, tflite.LOAD, tflite.INVOKE]),
    has_answers=False,
    companions=(),
    share=0.5,
    position=12,
)
