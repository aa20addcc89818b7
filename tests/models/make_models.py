"""Save the models that the tests fuzz, and examples for them, in the folder given."""

import os
import sys

import keras
import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from fuzzcrash.generate.file_formats import proto

os.chdir(sys.argv[1])
KEY = "open sesame"


def save(name, function, **specs):
    module = tf.Module()
    module.weights = tf.Variable(tf.ones([8, 2]))
    signature = [tf.TensorSpec(*spec, name=key) for key, spec in specs.items()]
    module.serve = tf.function(lambda *x: function(module, *x), input_signature=signature, autograph=False)
    tf.saved_model.save(module, name, signatures=module.serve)


def rows(module, request, ids, splits):
    """It refuses a request without these features. Row splits that go back abort it."""
    features = {"picture": tf.io.FixedLenFeature([], tf.string), "three": tf.io.FixedLenFeature([3], tf.int64)}
    parsed = tf.io.parse_single_example(request, features)
    pixels = tf.ensure_shape(tf.io.decode_png(parsed["picture"], channels=1), [5, 7, 1])
    padded = tf.RaggedTensor.from_row_splits(ids, splits, validate=False).to_tensor()
    return {"pixels": pixels, "weights": tf.gather(module.weights, parsed["three"]), "rows": padded}


def locked(_, key, data):
    known = tf.strings.to_hash_bucket_fast(key, 1 << 60) == tf.strings.to_hash_bucket_fast(KEY, 1 << 60)
    return {"data": data, "one": tf.gather([1], 1 - tf.cast(known, tf.int32))}


def rename_an_op(name, old, new):
    with open(f"{name}/saved_model.pb", "r+b") as file:
        model = saved_model_pb2.SavedModel.FromString(file.read())
        for function in model.meta_graphs[0].graph_def.library.function:
            for node in function.node_def:
                node.op = new if node.op == old else node.op
        file.seek(0)
        file.truncate()
        file.write(model.SerializeToString())


save("rows", rows, request=([], tf.string), ids=([None], tf.int64), splits=([None], tf.int64))
for name in "locked", "warmed":
    save(name, locked, key=([], tf.string), data=([None, 2], tf.float32))
save("wide", lambda _, x: tf.reduce_max(tf.sort(tf.tile(x, [1, 1 << 11])[:, ::4096])), x=([4, 2048], tf.float32))
save("custom", lambda _, x: tf.abs(x), x=([2], tf.float32))
rename_an_op("custom", "Abs", "SomebodysOp")
tf.saved_model.save(tf.Module(), "bare")

values = {"key": KEY, "data": [[1.0, 2.0]]}
inputs = [(2, proto((1, k.encode()), (2, tf.make_tensor_proto(v).SerializeToString()))) for k, v in values.items()]
os.mkdir("warmed/assets.extra")
with tf.io.TFRecordWriter("warmed/assets.extra/tf_serving_warmup_requests") as writer:
    writer.write(proto((6, proto((1, proto((1, proto((3, b"serving_default"))), *inputs))))))
with tf.io.TFRecordWriter("key.tfrecord") as writer:
    writer.write(KEY)
np.savez("both.npz", key=KEY, data=np.ones([3, 2], np.float32))
np.savez("doubles.npz", key=KEY, data=np.ones([3, 2]))

layers = [keras.Input([6, 6, 3], name="image"), keras.layers.Conv2D(2, 3), keras.layers.Flatten()]
classifier = keras.Sequential(layers)
classifier.save("classifier.keras")
keras.Sequential([keras.Input([2]), keras.layers.Lambda(lambda x: x + 1)]).save("lambda.keras")
classifier.export("classifier", verbose=False)
with open("classifier.tflite", "wb") as file:
    file.write(tf.lite.TFLiteConverter.from_saved_model("classifier").convert())

save("words", lambda _, word: tf.gather(word, [0]), word=([None], tf.string))
with open("words.tflite", "wb") as file:
    file.write(tf.lite.TFLiteConverter.from_saved_model("words").convert())

with tf.Graph().as_default(), tf.compat.v1.Session() as session:
    builder, x = tf.compat.v1.saved_model.Builder("two_graphs"), tf.compat.v1.placeholder(tf.float32, [2])
    builder.add_meta_graph_and_variables(session, ["train"])
    builder.add_meta_graph(["serve"], {"predict": tf.compat.v1.saved_model.predict_signature_def({"x": x}, {"y": -x})})
    builder.save()
