"""Producers of the files that ops read. Each writes one in the child's own folder, and returns its name."""

from fuzzcrash.case.model import Value, tensor
from fuzzcrash.generate.formats.file_formats import content
from fuzzcrash.generate.producers.builder import CallBuilder

FILE = "fuzzcrash_data"


def file(b: CallBuilder) -> Value:
    name = tensor("string", [], [FILE.encode()])
    b.op("WriteFile", filename=name, contents=tensor("string", [], [content(b.target.name, b.rng)]))
    return name


def checkpoint(b: CallBuilder) -> Value:
    b.op("SaveV2", prefix=FILE, tensor_names=["a"], shape_and_slices=[""], tensors=[b.data()])
    return tensor("string", [], [FILE.encode()])


def old_checkpoint(b: CallBuilder) -> Value:
    b.op("Save", filename=FILE, tensor_names=["a"], data=[b.data()])
    return tensor("string", [], [FILE.encode()])
