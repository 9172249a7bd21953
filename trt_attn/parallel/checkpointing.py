"""Under gradient checkpointing, diffusers calls Chroma's single blocks without their attention mask. This passes it."""

from collections.abc import Callable
from typing import Any

from torch.utils.hooks import RemovableHandle

_DOUBLE_BLOCK_ARGUMENTS = 5  # the last of which is the mask
_SINGLE_BLOCK_ARGUMENTS = 3  # after which the mask belongs


class _PassingMask:
    """Takes the place of a model's checkpointing function during one call."""

    def __init__(self, checkpoint: Callable[..., Any]) -> None:
        self.checkpoint = checkpoint
        self._mask: Any = None

    def __call__(self, block: Any, *arguments: Any) -> Any:
        if len(arguments) == _DOUBLE_BLOCK_ARGUMENTS:
            self._mask = arguments[-1]
        elif len(arguments) == _SINGLE_BLOCK_ARGUMENTS:
            arguments = (*arguments, self._mask)
        return self.checkpoint(block, *arguments)


def keep_mask(model: Any) -> list[RemovableHandle]:
    """Add the hooks that do it, and return them. Checkpointing may be turned on or off later."""
    return [model.register_forward_pre_hook(_wrap), model.register_forward_hook(_unwrap, always_call=True)]


def _wrap(model: Any, _: Any) -> None:
    if model.gradient_checkpointing:
        model._gradient_checkpointing_func = _PassingMask(model._gradient_checkpointing_func)


def _unwrap(model: Any, *_: Any) -> None:
    if isinstance(model._gradient_checkpointing_func, _PassingMask):
        model._gradient_checkpointing_func = model._gradient_checkpointing_func.checkpoint
