"""Functions with one planted fault in a derivative each, and right ones beside them."""

import tensorflow as tf


def _cube(slope):
    def cube(x):
        @tf.custom_gradient
        def inner(x):
            return tf.stop_gradient(x) ** 3, lambda upstream: slope(tf.math.conj(x), upstream)

        return inner(tf.convert_to_tensor(x))

    return cube


@tf.custom_gradient
def _wrong_backwards(x):
    return tf.identity(x), lambda upstream: 2 * upstream


def wrong_first(x):
    return _cube(lambda x, upstream: upstream * 2 * x * x)(x)


def wrong_second(x):
    return _cube(lambda x, upstream: upstream * 3 * x * tf.stop_gradient(x))(x)


def wrong_forward(x):
    """Forward mode differentiates the gradient by its upstream value, and reverse mode never does."""
    return _cube(lambda x, upstream: _wrong_backwards(upstream) * 3 * x * x)(x)


def right(x):
    return x * x * tf.sin(x)


def right_with_a_kink(x):
    return tf.abs(x) + tf.nn.elu(x)
