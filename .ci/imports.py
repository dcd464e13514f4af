#!/usr/bin/env python3
"""Checks that modules use only those below them in src/lib.rs, and that no two files import each other."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

Module = tuple[str, ...]
SOURCE = Path(__file__).resolve().parent.parent / "src"
ITEM = r"^(?:pub(?:\([^)]*\))? )?(?:async |const )?(?:struct|enum|trait|type|fn|const|static) (\w+)"
USE = r"^(pub(?:\([^)]*\))? )?use ([^;]+);"


def read_modules() -> dict[Module, str]:
    """The code of each module, without comments and tests."""
    modules = {}
    for path in SOURCE.rglob("*.rs"):
        parts = path.relative_to(SOURCE).with_suffix("").parts
        if not {"tests", "fuzz", "lib", "main"} & set(parts):
            code = re.split(r"#\[cfg\(test\)\]\nmod \w+ \{", path.read_text())[0]
            modules[parts[:-1] if parts[-1] == "mod" else parts] = re.sub(r"//.*", "", code)
    return modules


def paths(tree: str) -> Iterator[Module]:
    """`a::{b, c::{self, d}}` as a::b, a::c and a::c::d."""
    stack: list[list[str]] = [[]]
    current: list[str] = []
    for token in re.findall(r"\w+|[{},*]", re.sub(r" as \w+", "", tree)) + [","]:
        if token == "{":
            stack.append(stack[-1] + current)
        elif token not in ",}":
            current.append(token)
            continue
        elif current:
            yield tuple(stack[-1] + (current[:-1] if current[-1] == "self" else current))
        if token == "}":
            stack.pop()
        current = []


def resolve(modules: dict[Module, str], origin: Module, path: Module) -> Module | None:
    """The module that defines what `path` names, through any re-exports."""
    if path[0] not in ("crate", "self", "super") and (*origin, path[0]) not in modules:
        return None
    here = origin
    for name in path:
        if name in ("crate", "self", "super"):
            here = {"crate": (), "self": here, "super": here[:-1]}[name]
        elif (*here, name) in modules:
            here = (*here, name)
        else:
            uses = (used for _, tree in re.findall(USE, modules.get(here, ""), re.MULTILINE) for used in paths(tree))
            return next((resolve(modules, here, used) for used in uses if used[-1] == name), here)
    return here


def imports(modules: dict[Module, str], module: Module) -> set[Module]:
    code = modules[module]
    used = [path for public, tree in re.findall(USE, code, re.MULTILINE) if not public for path in paths(tree)]
    inline = re.findall(r"(?<![\w:.])(\w+(?:::\w+)+)", re.sub(USE, "", code, flags=re.MULTILINE))
    used += [tuple(path.split("::")) for path in inline]
    found = {resolve(modules, module, path) for path in used}
    return {other for other in found if other and other != module and re.search(ITEM, modules[other], re.MULTILINE)}


def main() -> int:
    modules = read_modules()
    # Blank lines in lib.rs part the layers.
    layers = [
        re.findall(r"^mod (\w+);", block, re.MULTILINE) for block in (SOURCE / "lib.rs").read_text().split("\n\n")
    ]
    depth = {name: index for index, layer in enumerate(layers) for name in layer}
    graph = {module: imports(modules, module) for module in modules}
    faults = []
    for module, others in sorted(graph.items()):
        for other in sorted(others):
            if depth[other[0]] < depth[module[0]]:
                faults.append(f"{'::'.join(module)} uses {'::'.join(other)}, which is above it")
            elif module < other and module in graph[other]:
                faults.append(f"{'::'.join(module)} and {'::'.join(other)} import each other")
    print("\n".join(faults) or f"imports of {len(modules)} files point one way")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
