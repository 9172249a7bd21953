"""Lets a model whose weights are in a checkpoint run, with one block's weights in memory at a time."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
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
    paths = {model.get_submodule(path): path for path in blocks}

    def read(block: nn.Module, _: Any) -> None:
        load_weights(block, weights.inside(paths[block]), block.state_dict())

    def drop(block: nn.Module, *_: Any) -> None:
        floats = {name: x.to("meta") for name, x in block.state_dict().items() if x.is_floating_point()}
        block.load_state_dict(floats, strict=False, assign=True)

    with ExitStack() as hooks:
        for block in paths:
            hooks.enter_context(block.register_forward_pre_hook(read))
            hooks.enter_context(block.register_forward_hook(drop, always_call=True))
        yield
