"""Makes a model's gradients whole on every rank, though each rank computes only those of its own tokens.

The ranks' shares must be added. They are averaged instead, and the output's gradient is first multiplied by the number
of ranks. So a term that every rank has whole, such as a penalty on the weights, counts once, and DDP's own average
changes nothing.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from trt_attn.ops.autograd import WithoutGradient
from trt_attn.parallel.peers import Peers


class WholeGradients:
    def __init__(self, peers: Peers) -> None:
        self.peers = peers
        self._hooks: Any = WeakIdKeyDictionary()  # by parameter
        self._refusal: str | None = None

    def watch(self, model: nn.Module) -> None:
        """At each call, since a LoRA may be added at any time."""
        self._refusal = None
        for name, weight in trainable(model).items():
            if any(hasattr(weight, mark) for mark in ("placements", "_is_flat_param", "_fsdp_flattened")):
                self._refusal = (
                    f"{name} is sharded, by FSDP or tensor parallelism, and has no gradient in a model that is fused "
                    "over a group. Call fuse without a group, or train whole weights."
                )
            elif weight not in self._hooks:
                self._hooks[weight] = weight.register_hook(self.peers.mean)

    def of_input(self, x: Any) -> Any:
        """Of an argument that every rank has whole."""
        if isinstance(x, list | tuple) and any(isinstance(each, Tensor) for each in x):
            return list(map(self.of_input, x))
        if isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled():
            (x := x.view_as(x)).register_hook(self.peers.mean)
        return x

    def of_output(self, x: Tensor) -> Tensor:
        """Of this rank's slice of the output."""
        if x.requires_grad and self._refusal:
            return WithoutGradient.apply(self._refusal, torch.clone, x)
        if x.requires_grad:
            x.register_hook(partial(torch.mul, other=self.peers.size))
        return x

    def remove(self) -> None:
        hooks: list[RemovableHandle] = list(self._hooks.values())
        for hook in hooks:
            hook.remove()
        self._hooks.clear()


def trainable(model: nn.Module) -> dict[str, Tensor]:
    return {name: x for name, x in model.named_parameters() if x.requires_grad} if torch.is_grad_enabled() else {}
