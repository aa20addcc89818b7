"""The sides that `--compare` can name. Each is one file in this package, and one entry here."""

from fuzzcrash.case.sides import elements, gpu, gradient, graph, heap, numpy, onednn, openvino, python, tflite, xla
from fuzzcrash.case.sides.side import Side

SIDES: dict[str, Side] = {
    module.__name__.rpartition(".")[2]: module.SIDE
    for module in (gpu, graph, xla, onednn, openvino, tflite, python, heap, gradient, numpy, elements)
}
