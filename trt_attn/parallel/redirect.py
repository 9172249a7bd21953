"""Runs FlashAttention in place of PyTorch's attention inside a module, whose own code still does all the rest.

The module's class is swapped for a subclass that wraps `__call__`. Unlike a wrapped `forward`, that survives the hooks
of accelerate and diffusers, and unlike a pair of hooks, it ends when a call is interrupted. Gradient checkpointing
calls the module again, so it is redirected again.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from trt_attn.errors import InputError
from trt_attn.ops.flash_attention import flash_attention

log = logging.getLogger(__name__)

_STATE = "_trt_attn_redirect"


@dataclass
class _Redirect:
    path: str
    precision: str | None
    deterministic: bool | int
    is_checked: bool = False  # whether a call has shown if the module uses PyTorch's attention

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """`scaled_dot_product_attention`, on the fused op."""
        if dropout_p:
            raise InputError(f"{self.path} drops out attention weights, which the fused op cannot. Call unfuse first.")
        if query.ndim not in (3, 4) or query.shape[-1] != value.shape[-1]:
            raise InputError(
                f"{self.path} attends with Q of {list(query.shape)} and V of {list(value.shape)}, but the fused op "
                "takes three or four axes, and heads of one width. Call unfuse first."
            )
        self.is_checked = True
        q, k, v = ((x if x.ndim == 4 else x[None]).transpose(1, 2) for x in (query, key, value))
        mask = None if attn_mask is None else _unexpanded(attn_mask)
        options: dict[str, Any] = {"precision": self.precision, "deterministic": self.deterministic}
        out = flash_attention(q, k, v, mask, scale=scale, causal=is_causal, **options).transpose(1, 2)
        return out if query.ndim == 4 else out[0]

    def check_backend(self, module: nn.Module) -> None:
        from diffusers.models.attention_dispatch import _AttentionBackendRegistry

        chosen = getattr(getattr(module, "processor", None), "_attention_backend", "native")
        backend = str(getattr(chosen := chosen or _AttentionBackendRegistry._active_backend, "value", chosen))
        if "native" not in backend:
            raise InputError(
                f"{self.path} uses diffusers' attention backend {backend!r}, which would bypass the fused op. "
                "Call set_attention_backend('native'), or unfuse."
            )

    def report_unfused(self, module: nn.Module) -> None:
        kind = type(getattr(module, "processor", module)).__name__
        if self.precision or self.deterministic:
            raise InputError(
                f"{self.path} ({kind}) does not call PyTorch's scaled_dot_product_attention, so the fused op cannot "
                "give it the precision or determinism that you asked for. Call fuse without them."
            )
        self.is_checked = True
        _warn_once(kind)


class _ToFusedOp(TorchFunctionMode):
    def __init__(self, redirect: _Redirect) -> None:
        super().__init__()
        self.redirect = redirect

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self.redirect.attend if func is scaled_dot_product_attention else func)(*args, **(kwargs or {}))


class _Redirected(nn.Module):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        redirect: _Redirect | None = getattr(self, _STATE, None)
        if redirect is None:
            return super().__call__(*args, **kwargs)
        redirect.check_backend(self)
        with _ToFusedOp(redirect):
            output = super().__call__(*args, **kwargs)
        if not redirect.is_checked:
            redirect.report_unfused(self)
        return output

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """pickle cannot find the subclass by its name."""
        own = next(kind for kind in type(self).__mro__ if not issubclass(kind, _Redirected))
        return _new_redirected, (own,), self.__getstate__()


def redirect(module: nn.Module, path: str, precision: str | None, deterministic: bool | int) -> None:
    """Send the module's calls of PyTorch's attention to the fused op, until `restore`. `path` is for messages."""
    vars(module)[_STATE] = _Redirect(path, precision, deterministic)
    if not isinstance(module, _Redirected):
        own: type = type(module)
        module.__class__ = _redirected_class(own)


def is_redirected(module: nn.Module) -> bool:
    return _STATE in vars(module)


def restore(module: nn.Module) -> None:
    """Undo `redirect`, if it was called. The subclass stays if other code, such as FSDP, has since derived from it."""
    vars(module).pop(_STATE, None)
    if type(module).__bases__[0] is _Redirected:
        module.__class__ = type(module).__bases__[1]


@cache
def _redirected_class(kind: type) -> type:
    """A subclass under the module's own name, by which diffusers looks things up."""
    return type(kind.__name__, (_Redirected, kind), {"__module__": kind.__module__})


def _new_redirected(kind: type) -> Any:
    return object.__new__(_redirected_class(kind))


@cache
def _warn_once(kind: str) -> None:
    log.warning("%s does not call PyTorch's scaled_dot_product_attention, so it runs as it did, unfused.", kind)


def _unexpanded(mask: Tensor) -> Tensor:
    """The op needs a contiguous mask, and would otherwise copy an expanded one out to its full size."""
    return mask[tuple(slice(1) if stride == 0 else slice(None) for stride in mask.stride())]
