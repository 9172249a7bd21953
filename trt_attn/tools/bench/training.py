"""Attention's backward pass, ours and PyTorch's, each on inputs in the layout that it prefers."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from trt_attn.plugins.pytorch import flash_attention
from trt_attn.tools.bench.inputs import attention_inputs
from trt_attn.tools.bench.results import attention_flops


def backward_flops(tokens: int) -> int:
    """Count five products to the forward pass's two, as is usual, however many a kernel computes."""
    return attention_flops(tokens) * 5 // 2


@dataclass
class Training:
    attend: Callable[..., Tensor]
    inputs: list[Tensor]
    mode: Callable[[], AbstractContextManager[None]] = nullcontext

    def both_passes(self) -> object:
        return torch.autograd.grad(self._forward(), self.inputs, self._d_out)

    def backward(self) -> object:
        """Run the backward pass. The first call also runs the forward pass."""
        with self.mode():
            return torch.autograd.grad(self._out, self.inputs, self._d_out, retain_graph=True)

    def _forward(self) -> Tensor:
        with torch.enable_grad():
            return self.attend(*(x.requires_grad_() for x in self.inputs))

    @cached_property
    def _out(self) -> Tensor:
        return self._forward()

    @cached_property
    def _d_out(self) -> Tensor:
        return torch.randn_like(self.inputs[0])


def ours(tokens: int, dtype: torch.dtype, device: str) -> Training:
    return Training(partial(flash_attention, deterministic=True), attention_inputs(tokens, dtype, device))


def pytorchs(tokens: int, dtype: torch.dtype, device: str, backend: SDPBackend, deterministic: bool) -> Training:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(q, k, v)

    by_head = [x.transpose(1, 2) for x in attention_inputs(tokens, dtype, device)]
    inputs = [x.contiguous() if device == "cpu" else x for x in by_head]
    return Training(attend, inputs, partial(_deterministic_algorithms, deterministic))


@contextmanager
def _deterministic_algorithms(on: bool) -> Iterator[None]:
    """Set PyTorch's deterministic mode without its filling of new tensors, which is not part of a kernel's time."""
    settings: Any = torch.utils.deterministic
    mode, fills = torch.get_deterministic_debug_mode(), settings.fill_uninitialized_memory
    torch.set_deterministic_debug_mode("error" if on else "default")
    settings.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        settings.fill_uninitialized_memory = fills
