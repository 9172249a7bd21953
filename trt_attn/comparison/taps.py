"""Watches what passes through the modules of a diffusers block, without changing them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from trt_attn.exporter.pytorch_model import arithmetic, attention_by_head, cast_floats
from trt_attn.formats.manifest import OpRecord
from trt_attn.ops.nodes import unnumbered

FP16_MAX = torch.finfo(torch.float16).max
PACKED = ("qkv", "txt_qkv")  # FusedQKNormRope's inputs that are projections
Sdpa = dict[str, Any]  # the arguments of scaled_dot_product_attention


@dataclass
class OverflowDetector:
    """Finds the first module, in a run that is wider than fp16, whose output fp16 cannot hold."""

    wanted: bool
    found: tuple[str, float] | None = None  # its path and its largest value

    @contextmanager
    def over(self, root: nn.Module, prefix: str = "") -> Iterator[None]:
        with ExitStack() as hooks:
            for path, module in root.named_modules(prefix=prefix) if self.wanted else ():
                hooks.enter_context(module.register_forward_hook(lambda _, __, out, path=path: self.see(path, out)))
            yield

    def see(self, path: str, outputs: Any) -> None:
        for x in tree_leaves(outputs) if self.wanted else ():
            if not self.found and isinstance(x, Tensor) and (largest := x.abs().max().item()) > FP16_MAX:
                self.found = path, largest


class _Stop(Exception):
    pass


@dataclass
class AttentionTap(TorchFunctionMode):
    """Records what passes through one attention module: its arguments, its projections, and its calls of SDPA."""

    module: nn.Module
    names: Sequence[str]  # of the projections, within the module
    stop_at_attention: bool = False
    inside: bool = False  # A block may have other attention modules.
    arguments: tuple[Any, Any] = ((), {})
    projections: dict[str, Tensor] = field(default_factory=dict)  # Those given at the start replace the real ones.
    calls: list[Sdpa] = field(default_factory=list)
    sdpa: Sdpa = field(default_factory=dict)  # the call that the methods below are about; at first, the latest

    @classmethod
    def of(cls, model: nn.Module, path: str, records: Sequence[OpRecord]) -> Self:
        """A tap on the module at `path`, for those of the fused ops that it makes."""
        own = (record for record in records if unnumbered(record.path)[0] == path)
        keys = (key for record in own for name in PACKED for key in record.weights.get(name, ()))
        return cls(model.get_submodule(path), [key.removesuffix(".weight") for key in keys])

    @contextmanager
    def recording(self) -> Iterator[None]:
        def keep_arguments(_: nn.Module, *arguments: Any) -> None:
            self.arguments, self.inside = arguments, True

        def leave(*_: Any) -> None:
            self.inside = False

        def keep_projection(name: str, _: nn.Module, __: Any, output: Tensor) -> Tensor:
            return self.projections.setdefault(name, output)

        with ExitStack() as hooks, self:
            hooks.enter_context(self.module.register_forward_pre_hook(keep_arguments, with_kwargs=True))
            hooks.enter_context(self.module.register_forward_hook(leave))
            for name in self.names:
                hooks.enter_context(
                    self.module.get_submodule(name).register_forward_hook(partial(keep_projection, name))
                )
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.inside and func is nn.functional.scaled_dot_product_attention:
            self.sdpa = dict(zip(("query", "key", "value", "attn_mask"), args, strict=False)) | (kwargs or {})
            self.calls.append(self.sdpa)
            if self.stop_at_attention:
                raise _Stop
        return func(*args, **(kwargs or {}))

    def qkv(self) -> list[Tensor]:
        """The Q, K and V of the SDPA call in our layout, with tokens before heads."""
        return [self.sdpa[name].transpose(1, 2) for name in ("query", "key", "value")]

    def reference_qkv(self, dtype: torch.dtype) -> list[Tensor]:
        """The Q, K and V that diffusers makes of the same projections in a wider dtype. The module is left in it."""
        projections = cast_floats(self.projections, dtype)
        reference = AttentionTap(self.module.to(dtype), self.names, True, projections=projections)
        positional, keywords = cast_floats(self.arguments, dtype)
        with suppress(_Stop), arithmetic(dtype, self.sdpa["query"].device), reference.recording():
            self.module(*positional, **keywords)
        return reference.qkv()

    def reference_attention(self) -> Tensor:
        return attention_by_head(**cast_floats(self.sdpa, torch.float64)).transpose(1, 2)
