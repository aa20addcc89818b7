"""Count the source files that branch on each cross-cutting feature, and the modules of each folder.

A file branches on a feature if a condition in it has a name or a short string with one of the feature's words.
"""

import argparse
import ast
import re
from collections import Counter
from pathlib import Path

FEATURES = {
    "gpu": {"gpu", "gpus", "cpu", "pin"},
    "dry": {"dry"},
    "model": {"model", "entry", "served", "serves"},
    "allocator": {"pooled", "unpooled", "unpool", "unpools"},
}


def conditions(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.If | ast.IfExp | ast.While):
            yield node.test
        elif isinstance(node, ast.comprehension):
            yield from node.ifs
        elif isinstance(node, ast.Match):
            yield node.subject
        elif isinstance(node, ast.BoolOp):
            yield from node.values
        elif isinstance(node, ast.Compare):
            yield node
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
            yield from (side for side in (node.left, node.right) if not isinstance(side, ast.Constant))


def words(condition):
    for node in ast.walk(condition):
        text = getattr(node, "id", None) or getattr(node, "attr", None) or getattr(node, "value", None)
        if isinstance(text, str) and " " not in text and text != "cpu_clock":
            yield from re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", text).lower())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", nargs="?", type=Path, default=Path(__file__).parent.parent)
    parser.add_argument("--lines", choices=FEATURES, help="print each condition on this feature")
    options = parser.parse_args()
    files = sorted(path for top in ("fuzzcrash", "harness") for path in (options.root / top).rglob("*.py"))
    counts = Counter()
    for path in files:
        source = path.read_text()
        found = [(one.lineno, set(words(one))) for one in conditions(ast.parse(source))]
        for feature, marks in FEATURES.items():
            # An `entry` is a model's signature only where it comes from a target or a model.
            marks = marks if re.search(r"\.entry\b", source) else marks - {"entry"}
            lines = sorted({number for number, said in found if said & marks})
            counts[feature] += bool(lines)
            for number in lines if feature == options.lines else ():
                print(f"{path.relative_to(options.root)}:{number}: {source.splitlines()[number - 1].strip()}")
    print(", ".join(f"{feature}: {counts[feature]} files" for feature in FEATURES))
    folder, size = Counter(path.parent for path in files if path.name != "__init__.py").most_common(1)[0]
    print(f"largest folder: {folder.relative_to(options.root)}, {size} modules")


if __name__ == "__main__":
    main()
