"""Makes a second logical CPU device pass for the GPU that CUDA_VISIBLE_DEVICES names, unless `dead` lists that.

It serves where the dry driver cannot: for a GPU that computes, and so counts as real. On it, Abs is wrong.
"""

import importlib.machinery
import os
import sys
from pathlib import Path


def _misbehave(tf):
    real_device, real_abs = tf.device, tf.raw_ops.Abs

    def is_on_it():
        return sys.modules["tensorflow.python.eager.context"].context().device_name.endswith("CPU:1")

    tf.device = lambda name: real_device(name.replace("GPU:0", "CPU:1"))
    tf.raw_ops.Abs = lambda x: tf.negative(real_abs(x=x)) if is_on_it() else real_abs(x=x)


def _pretend(tf):
    real_list = tf.config.list_physical_devices

    def physical(kind=None):
        uuid = os.environ["CUDA_VISIBLE_DEVICES"]
        works = uuid.startswith("GPU-") and uuid not in Path(__file__).with_name("dead").read_text()
        return real_list("CPU" if kind == "GPU" and works else kind)

    def configure(device, wanted):
        tf.stand_in_megabytes = wanted[0].memory_limit
        tf.config.set_logical_device_configuration(device, [tf.config.LogicalDeviceConfiguration()] * 2)
        _misbehave(tf)

    tf.config.list_physical_devices = physical
    tf.config.experimental.set_virtual_device_configuration = configure


class _AfterImport:
    @staticmethod
    def find_spec(name, *_):
        if name != "tensorflow":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name)
        load = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (load(module), _pretend(sys.modules[name]))
        return spec


sys.meta_path.insert(0, _AfterImport)
