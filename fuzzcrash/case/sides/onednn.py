"""Eager mode with oneDNN off, against eager mode with it on."""

from fuzzcrash.case.sides.side import Side, in_another_process

SIDE = Side(
    in_another_process("sys.executable"),
    apart=True,
    onednn=False,
    variables={"TF_ENABLE_ONEDNN_OPTS": '"0" if "OTHER_SIDE" in os.environ else "1"'},
    rechecks_unasked=True,
    position=4,
)
