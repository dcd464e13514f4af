#!/usr/bin/env python3
"""Checks that no top-level module uses one from a higher layer. Blank lines in src/lib.rs part the layers."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

SOURCE = Path(__file__).resolve().parent.parent / "src"


def used_modules(code: str, nesting: int) -> Iterator[str]:
    """The first name of each path from the crate's root, in a module that is `nesting` levels below the root."""
    for path in re.findall(rf"\b(?:crate::|(?:super::){{{nesting}}})(\w+|\{{[^;]*)", code):
        # Only the first name of each branch counts in `{a::{b, c}, d}`.
        yield from re.findall(r"\w+", re.sub(r"::\s*\w+| as \w+", "", without_inner_groups(path)))


def without_inner_groups(path: str) -> str:
    shorter = re.sub(r"::\{[^{}]*\}", "", path)
    return path if shorter == path else without_inner_groups(shorter)


def main() -> int:
    blocks = (SOURCE / "lib.rs").read_text().split("\n\n")
    layer = {name: n for n, block in enumerate(blocks) for name in re.findall(r"^mod (\w+);", block, re.MULTILINE)}
    faults = []
    for file in sorted(SOURCE.rglob("*.rs")):
        module = [part for part in file.relative_to(SOURCE).with_suffix("").parts if part != "mod"]
        if {"tests", "fuzz", "lib", "main"} & set(module):
            continue
        code = re.sub(r"//.*", "", re.split(r"#\[cfg\(test\)\]\nmod \w+ \{", file.read_text())[0])
        above = {name for name in used_modules(code, len(module)) if name in layer and layer[name] < layer[module[0]]}
        faults += [f"{file.relative_to(SOURCE.parent)} uses {name}, which is above it" for name in sorted(above)]
    print("\n".join(faults) or f"{len(layer)} modules use none above them")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
