"""Clears the dimension names that a trace made up.

The next trace may use the same name for another size, and runtimes assume that equal names mean equal sizes.
"""

from collections.abc import Container

import onnx_ir as ir


def clear_dimensions(graph: ir.Graph, keep: Container[str | None]) -> None:
    """In each node's outputs, make every symbolic dimension unknown unless its name is in `keep`."""
    for value in (value for node in graph for value in node.outputs):
        if value.shape is not None:
            value.shape = ir.Shape(
                [size if isinstance(size, int) or size.value in keep else None for size in value.shape]
            )
