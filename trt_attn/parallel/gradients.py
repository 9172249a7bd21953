"""Makes a model's gradients whole on every rank, though each rank computes only those of its own tokens.

The ranks' shares must be added. They are averaged instead, and the output's gradient is first multiplied by the number
of ranks. So a term that every rank has whole, such as a penalty on the weights, counts once, and DDP's own average
changes nothing.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from trt_attn.ops.autograd import WithoutGradient
from trt_attn.parallel.digests import is_sharded, weight_differences
from trt_attn.parallel.peers import Peers

_INPUT = "trt_attn_input"  # marks the autograd node through which an input's gradient leaves the model
MOST_TRAINED_DIFFERENCE = 0.1  # Stochastic rounding on each rank stays below it, and another seed gives about 1.


class WholeGradients:
    def __init__(self, peers: Peers) -> None:
        self.peers = peers
        self._hooks: Any = WeakIdKeyDictionary()  # by weight

    def of_input(self, x: Any) -> Any:
        """Return `x`, an argument that every rank has whole, with a hook that averages its gradient over the ranks."""
        if isinstance(x, list | tuple) and any(isinstance(item, Tensor) for item in x):
            return list(map(self.of_input, x))
        if isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled():
            x = x.view_as(x)
            x.register_hook(self.peers.mean)
            node: Any = x.grad_fn
            node.metadata[_INPUT] = True
        return x

    def of_output(self, model: nn.Module, x: Tensor) -> Tensor:
        """Return `x`, this rank's slice of the output, with hooks that make the weights' gradients whole.

        The weights are looked up at each call, since a LoRA may be added at any time.
        """
        if not x.requires_grad:
            return x
        weights = trainable(model)
        model_weight_ids = set(map(id, weights.values()))
        outside = {
            f"Weight {index} outside the transformer, of shape {list(weight.shape)},": weight
            for index, weight in enumerate(leaf for leaf in _leaves(x) if id(leaf) not in model_weight_ids)
        }
        weights |= outside
        self.peers.agree("Training", x, lambda: ({"the weights that require a gradient": len(weights)}, None))
        if refusal := _why_not_whole(weights) or self._why_not_alike(outside, x.device):
            return WithoutGradient.apply(refusal, torch.clone, x)
        for weight in weights.values():
            if weight not in self._hooks:
                self._hooks[weight] = weight.register_hook(self.peers.mean)
        x.register_hook(partial(torch.mul, other=self.peers.size))
        return x

    def is_trained(self, weight: Tensor) -> bool:
        """Whether a backward pass may have reached `weight` since `fuse`."""
        return weight in self._hooks

    def remove(self) -> None:
        for hook in list(self._hooks.values()):
            hook.remove()
        self._hooks.clear()

    def _why_not_alike(self, weights: dict[str, Tensor], device: torch.device) -> str | None:
        differ = weight_differences(self.peers, weights, device) > MOST_TRAINED_DIFFERENCE
        if differ.any():
            rank, index = differ.nonzero()[0].tolist()
            return (
                f"{list(weights)[index]} holds other values on rank {rank} than on rank 0, but the ranks train one "
                "model. Seed every rank alike before you add an adapter, and take the same optimizer steps on each."
            )
        return None


def trainable(model: nn.Module) -> dict[str, Tensor]:
    return {name: x for name, x in model.named_parameters() if x.requires_grad} if torch.is_grad_enabled() else {}


def _leaves(output: Tensor) -> Iterator[Tensor]:
    """Yield the leaf tensors that reach `output` other than through a model input.

    Some trainers keep a LoRA in a module beside the model.
    """
    pending: list[Any] = [output.grad_fn]
    seen = {None}
    while pending:
        if (node := pending.pop()) in seen or _INPUT in node.metadata:
            continue
        seen.add(node)
        if hasattr(node, "variable"):
            yield node.variable
        pending += [next_node for next_node, _ in node.next_functions]


def _why_not_whole(weights: dict[str, Tensor]) -> str | None:
    for name, weight in weights.items():
        if is_sharded(weight):
            return (
                f"{name} is sharded, by FSDP or tensor parallelism, and has no gradient in a model that is fused "
                "over a group. Call fuse without a group, or train whole weights."
            )
    return None
