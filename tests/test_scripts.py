"""The benchmarks are too slow to run here, but what they import from the package must exist."""

import ast
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("script", sorted(ROOT.glob("benchmarks/*.py")), ids=lambda path: path.name)
def test_its_imports_exist(script):
    for node in ast.walk(ast.parse(script.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("trt_attn"):
            for each in node.names:
                assert hasattr(import_module(node.module), each.name) or import_module(f"{node.module}.{each.name}")
