"""Lets a model whose weights are in a checkpoint run, with one block's weights in memory at a time."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from trt_attn.exporter.checkpoint import Checkpoint


def load_weights(model: nn.Module, weights: Checkpoint, names: Collection[str]) -> None:
    """Put the checkpoint's tensors of those names into the model."""
    state = model.state_dict()
    tensors = {name: weights.tensor(name, state[name].dtype) for name in names if name in weights.tensors}
    model.load_state_dict(tensors, strict=False, assign=True)


@contextmanager
def reading_blocks(model: nn.Module, weights: Checkpoint, blocks: Collection[str]) -> Iterator[None]:
    """Make each of `blocks` read its weights whenever it is called, and drop them afterwards."""

    def read(path: str, block: nn.Module, _: Any) -> None:
        load_weights(block, weights.inside(path), block.state_dict())

    def drop(block: nn.Module, *_: Any) -> None:
        floats = {name: x.to("meta") for name, x in block.state_dict().items() if x.is_floating_point()}
        block.load_state_dict(floats, strict=False, assign=True)

    with ExitStack() as hooks:
        for path in blocks:
            block = model.get_submodule(path)
            hooks.enter_context(block.register_forward_pre_hook(partial(read, path)))
            hooks.enter_context(block.register_forward_hook(drop, always_call=True))
        yield
