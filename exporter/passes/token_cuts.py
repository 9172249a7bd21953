"""Finds Q, K or V as it was before a model cut its tokens into segments, or joined them with cached ones."""

from collections.abc import Container
from typing import NamedTuple

import torch
from torch import Tensor, fx

aten = torch.ops.aten
_SWAPS = ({1, 2}, {-3, -2})  # of the axes of heads and tokens


class Heads(NamedTuple):
    """A node whose value is `[batch, heads, tokens, head_dim]`, as attention takes it, or has its tokens first."""

    node: fx.Node
    tokens_first: bool = False

    def by_token(self, value: Tensor) -> Tensor:
        """A value of the node, as `[batch, tokens, heads, head_dim]`."""
        return value if self.tokens_first else value.transpose(1, 2)

    @property
    def shape(self) -> tuple[int, ...]:
        """In that order too."""
        batch, first, second, width = self.node.meta["val"].shape
        return (batch, first, second, width) if self.tokens_first else (batch, second, first, width)


def before_cuts(heads: Heads, projected: Container[fx.Node]) -> Heads:
    """The earliest node from which `heads` takes all of its own tokens. `projected` has the nodes that hold any."""
    node, token_axes = heads.node, (1, -3) if heads.tokens_first else (2, -2)
    sources = [source for source in node.all_input_nodes if source in projected]
    rest = node.args[1:]
    if node.target in (aten.slice.Tensor, aten.cat.default) and rest[:1] and rest[0] in token_axes:
        earlier = {before_cuts(Heads(source, heads.tokens_first), projected) for source in sources}
        return earlier.pop() if len(earlier) == 1 else heads
    is_swap = (node.target is aten.transpose.int and set(rest) in _SWAPS) or (
        node.target is aten.permute.default and rest == ([0, 2, 1, 3],)
    )
    if sources and (is_swap or node.target in (aten.clone.default, aten.contiguous.default)):
        source = Heads(sources[0], heads.tokens_first != is_swap)
        return heads if (earliest := before_cuts(source, projected)) == source and not is_swap else earliest
    return heads
