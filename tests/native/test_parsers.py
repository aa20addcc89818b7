"""The decoders' own blocks, and the changes to bytes that reach them."""

import contextlib
import os
from random import Random

import numpy as np
import pytest
from builders import call

from fuzzcrash.case import render
from fuzzcrash.case.config import PLAIN
from fuzzcrash.case.model import Case, tensor
from fuzzcrash.case.safe_strings import strings_are_harmless
from fuzzcrash.generate.call_search import CallSearch
from fuzzcrash.generate.formats import file_formats, havoc, png_chunks
from fuzzcrash.generate.mutate.context import MutationContext
from fuzzcrash.generate.search import Brief, Proposal, Source
from fuzzcrash.generate.target_state import TargetState
from fuzzcrash.native.coverage import open_coverage
from fuzzcrash.native.symbols import function_at
from fuzzcrash.sandbox.child import Options
from fuzzcrash.sandbox.outcome import Ending, Outcome


def decoding(op, data):
    return Case((call(f"tf.raw_ops.{op}", contents=tensor("string", [], [data])),))


def changed(catalog, op, data, count):
    known, target, rng = TargetState([decoding(op, data)]), catalog.get(f"tf.raw_ops.{op}"), Random(0)
    return [havoc.havoc(known, target, rng) for _ in range(count)]


def test_changed_files_reach_the_decoders_own_code(sandbox, catalog):
    formats = {"DecodePng": file_formats.png, "DecodeGif": file_formats.gif, "DecodeWav": file_formats.wav}
    cases = [case for op, build in formats.items() for case in changed(catalog, op, build(int), 150)]
    with (
        open_coverage(sandbox) as (coverage, _),
        contextlib.closing(sandbox.child(PLAIN, Options(1 << 30, largest=1 << 20, cover=coverage.cover))) as child,
    ):
        proto = f"tf.io.parse_tensor({file_formats.tensor_proto(int)!r}, tf.float32)"
        child.run([proto, *map(render.body, cases)], 60)
        names, first = set(), 0
        offsets = np.frombuffer(os.pread(coverage.cover.file, 4 * coverage.total, 0), np.uint32)
        for path, count in coverage.cover.libraries:
            reached = first + np.flatnonzero(coverage.owners[first : first + count] == 1)
            names, first = names | {function_at(path, offset) for offset in offsets[reached].tolist()}, first + count
    # Protobuf calls its parsers through tables, and libpng reads a chunk only if its length is right.
    assert any("TcParser::Fast" in name for name in names)
    assert {"png_handle_tRNS", "DGifGetLine", "tensorflow::wav::ReadString"} <= names


def test_a_changed_png_has_right_checksums(catalog):
    results = [havoc.strings(case)[0].data for case in changed(catalog, "DecodePng", file_formats.png(int), 200)]
    assert len(set(results)) > 150 and sum(png_chunks.mend(data) == data for data in results) > 190
    assert png_chunks.mend(file_formats.png(int)) == file_formats.png(int)


@pytest.mark.parametrize("data", [b"", b"0etc/passwd", b"a.-b", b"gs:.//a", b"mocalhost"])
def test_changed_bytes_name_no_path_or_host(catalog, data):
    assert all(map(strings_are_harmless, changed(catalog, "DecodeBmp", data, 1000)))


def test_a_refused_file_that_reached_a_new_block_is_changed_further(catalog):
    target, refused = catalog.get("tf.raw_ops.DecodeWav"), decoding("DecodeWav", b"#" * 40)
    explorer = CallSearch(MutationContext.on_pool(target, Random(0), "test"), TargetState(), Brief(covering=True))
    explorer.learn(Proposal(refused, Source.GUESS), Outcome(Ending.RAISED, "ValueError: no", fresh=1))
    assert any(b"####" in havoc.strings(one.case)[0].data for one in explorer.batch(20) if one.source is Source.HAVOC)
