"""Save the models that the tests fuzz, and examples for them, in the folder given."""

import functools
import gzip
import os
import shutil
import sys

import keras
import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from fuzzcrash.generate.formats.file_formats import proto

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
np.savez("doubles.npz", key=KEY, data=np.ones([3, 2]), labels=np.array([{}], object))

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


def save_all(name, **signatures):
    module = tf.Module()
    functions = {key: tf.function(f, input_signature=specs, autograph=False) for key, (f, specs) in signatures.items()}
    module.functions = dict(functions)
    tf.saved_model.save(module, name, signatures=functions)


def padded(values, splits):
    return tf.RaggedTensor.from_row_splits(values, splits, validate=False).to_tensor()


def is_the_key(key):
    return tf.strings.to_hash_bucket_fast(key, 1 << 60) == tf.strings.to_hash_bucket_fast(KEY, 1 << 60)


def unlock(key):
    return tf.gather([1], 1 - tf.cast(is_the_key(key), tf.int32))


def behind_a_key(_, key, ids, splits):
    return tf.cond(tf.reduce_sum(unlock(key)) > 0, lambda: padded(ids, splits), lambda: tf.zeros([0, 0], tf.int64))


def reads(_, splits, user):
    with tf.control_dependencies([tf.print(content := tf.io.read_file(os.path.abspath("private.txt")), user)]):
        return padded(tf.stack([content, user, user]), splits)


def pair(_, splits):
    """Its row splits are right for an input of the declared length, and go back for a longer one."""
    places = tf.range(tf.raw_ops.Size(input=splits, out_type=tf.int64))  # `tf.size` would trust the declared shape.
    return padded(tf.constant([1]), tf.where(places < 2, places, -1 - tf.abs(tf.sign(splits))))


def guarded(module, x):
    """All that an input can reach here is easy to reach."""
    tf.debugging.assert_less(tf.abs(x), 1e6)
    x = tf.cond(module.weights[0, 0] > 5, lambda: tf.exp(tf.sin(x)), lambda: tf.tanh(x))
    return tf.map_fn(lambda row: row @ tf.transpose(module.weights), x[:, None])


INTEGERS, TEXTS = ([None], tf.int64), ([None], tf.string)
with open("private.txt", "w") as file:
    file.write("PRIVATE-FILE")
save("batch", behind_a_key, key=TEXTS, ids=INTEGERS, splits=INTEGERS)
save("reads", reads, splits=INTEGERS, user=([], tf.string))
save(
    "rare",
    lambda _, key, x: [
        functools.reduce(lambda y, _: tf.tanh(y), range(30), x),
        tf.cond(is_the_key(key), lambda: tf.sin(x), lambda: x),
    ],
    key=([], tf.string),
    x=([2], tf.float32),
)
save("asserts", lambda module, x: [tf.Assert(x < x, [module.weights[0, 0] * 41.5625]), -x][1], x=([], tf.float32))
save("guarded", guarded, x=([None, 2], tf.float32))
save(
    "branch",
    lambda _, key, x: tf.cond(is_the_key(key), lambda: tf.exp(tf.sin(x)), lambda: -x),
    key=([], tf.string),
    x=([2], tf.float32),
)
save(
    "records",
    lambda _, examples: tf.io.parse_example(examples, {"a": tf.io.FixedLenFeature([2], tf.int64)}),
    examples=TEXTS,
)
save("div", lambda _, a, b: tf.math.floormod(a, b), a=([2], tf.int32), b=([2], tf.int32))
save("pair", pair, splits=([2], tf.int64))
save_all(
    "half",
    health=(lambda d: d + 1, [tf.TensorSpec([None, 2], name="d")]),
    serving_default=(lambda key: unlock(key), [tf.TensorSpec([], tf.string, "key")]),
)

shutil.copytree("div", "defaults")
with open("defaults/saved_model.pb", "r+b") as file:
    saved = saved_model_pb2.SavedModel.FromString(file.read())
    saved.meta_graphs[0].signature_def["serving_default"].defaults["b"].CopyFrom(tf.make_tensor_proto([7, 9]))
    file.seek(0)
    file.write(saved.SerializeToString())

v1 = tf.compat.v1
with tf.Graph().as_default(), v1.Session() as session:
    dense, sparse, handle = (
        v1.placeholder(tf.float32, [None, 2]),
        v1.sparse_placeholder(tf.float32),
        v1.placeholder(tf.variant),
    )
    ragged, define = v1.ragged.placeholder(tf.int64, 1, []), v1.saved_model.predict_signature_def
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(np.int64([1, 2]), [1.0, 2.0]), 0.0)
    weights, builder = v1.Variable(tf.ones([16, 2]), use_resource=False), v1.saved_model.Builder("mixed")
    session.run(weights.initializer)
    signatures = {
        "health": define({"d": dense}, {"y": dense + 1}),
        "opaque": define({"h": handle}, {"y": tf.identity(handle)}),
        "ragged": define({"ids": ragged}, {"y": table.lookup(ragged.values), "lengths": ragged.row_lengths()}),
        "serving_default": define({"x": sparse}, {"y": tf.sparse.sparse_dense_matmul(sparse, weights)}),
    }
    builder.add_meta_graph_and_variables(session, ["serve"], signatures, main_op=v1.tables_initializer())
    builder.save()

sparse = keras.Input([16], sparse=True, name="x")
keras.Model(sparse, keras.layers.Dense(2)(sparse)).save("sparse.keras")
ragged = keras.Input([None], dtype="int32", ragged=True, name="ids")
keras.Model(ragged, keras.layers.Embedding(100, 2)(ragged)).save("ragged.keras")
classifier.save("classifier.h5")
keras.Sequential([keras.Input([2]), keras.layers.Lambda(lambda x: x + 1)]).save("lambda.h5")
shutil.copy("lambda.h5", "disguised.keras")
classifier.save_weights("only.weights.h5")
save("pick", lambda _, ids: tf.gather(tf.range(4.0), ids + 1000), ids=([2], tf.int32))
with open("pick.tflite", "wb") as file:
    file.write(tf.lite.TFLiteConverter.from_saved_model("pick").convert())

RECORD = tf.train.Example(features={"feature": {"a": {"int64_list": {"value": [1, 2]}}}}).SerializeToString()
spec, examples = proto((3, b"serving_default")), proto((1, proto((1, RECORD))))
predict = proto(
    (1, proto((2, proto((1, 3))))),
    (2, proto((1, b"examples"), (2, tf.make_tensor_proto([RECORD]).SerializeToString()))),
)
feed = proto((1, b"serving_default_examples:0"), (2, tf.make_tensor_proto([RECORD]).SerializeToString()))
RECORD_FILES = {
    "train-00000-of-00001": (RECORD, None),
    "d.tfrecord.gz": (RECORD, "GZIP"),
    "zlib.json": (RECORD, "ZLIB"),
    "classify.log": (proto((2, proto((1, proto((1, spec), (2, examples)))))), None),
    "context.log": (proto((3, proto((1, proto((1, spec), (2, proto((2, proto((1, b""), (2, RECORD)))))))))), None),
    "multi.log": (proto((4, proto((1, proto((1, proto((1, spec))), (2, examples)))))), None),
    "session.log": (proto((5, proto((1, proto((1, spec), (2, feed)))))), None),
    "streamed.log": (proto((7, proto((1, predict)))), None),
}
for name, (content, compression) in RECORD_FILES.items():
    with tf.io.TFRecordWriter(name, compression) as writer:
        writer.write(content)
with open("record.bin", "wb") as file:
    file.write(RECORD)
with gzip.open("classify.json.gz", "wt") as file:
    file.write('{"examples": [{"a": [1, 2]}]}')
