"""Circles between modules, which import-linter's layers leave open."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import selfhealing

ROOT = Path(selfhealing.__file__).parent


def imports_of(file, modules):
    """Yield the package's modules that `file` imports anywhere, for type checking too."""
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module in modules:
            for name in node.names:
                inner = f"{node.module}.{name.name}"
                yield inner if inner in modules else node.module


def test_no_modules_import_each_other_in_a_circle():
    modules = {
        ".".join(file.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): file
        for file in ROOT.rglob("*.py")
    }
    graph = {name: set(imports_of(file, modules)) for name, file in modules.items()}
    order = list(TopologicalSorter(graph).static_order())  # which raises on a circle
    assert order.index("selfhealing.api.method") < order.index("selfhealing.harness.healing.heal")
