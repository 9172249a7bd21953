"""`fuse` and `unfuse`: puts the fused ops into a diffusers transformer, and takes them out."""

import logging
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from torch import nn
from torch.utils.hooks import RemovableHandle

from trt_attn.errors import InputError
from trt_attn.families import Family
from trt_attn.families.attention import FusedProcessor
from trt_attn.ops import FlashAttention
from trt_attn.parallel.checkpointing import keep_mask
from trt_attn.parallel.checks import attention_modules, check_call, family_of, layout_of, refuse_other_splitting
from trt_attn.parallel.peers import Peers
from trt_attn.parallel.redirect import redirect, restore
from trt_attn.parallel.schedule import check_head_ranks
from trt_attn.parallel.sharding import Sharding
from trt_attn.skipping.model import enable_cache

log = logging.getLogger(__name__)

Model = TypeVar("Model", bound=nn.Module)


@dataclass
class _Undo:
    processors: dict[str, Any]
    hooks: list[RemovableHandle | Sharding]


def fuse(
    transformer: Model,
    group: Any = None,
    *,
    head_ranks: int = 1,
    precision: str | None = None,
    deterministic: bool | int = False,
) -> Model:
    """Make any diffusers transformer run the fused ops, in place, and return it.

    Without a `group` it runs on one device. With one, such as `torch.distributed.group.WORLD`, every rank passes the
    same whole inputs, computes a slice of the tokens, and gets the whole output, and in training the whole gradients.
    `precision` and `deterministic` are the ops'. A second call replaces the first. The model's `enable_cache` then
    also takes a `ForecastConfig`.

    Raises `TrtAttnError`, and changes nothing, for another kind of model, or for a group with a model or an attention
    processor that cannot be split over ranks.
    """
    family = family_of(transformer)
    modules = attention_modules(transformer)
    if not modules:
        raise InputError(f"A {family.class_name} has no attention module to fuse. Run it as it is.")
    op = FlashAttention(precision=precision, deterministic=deterministic)
    kinds = {path: kind for path, attn in modules.items() if (kind := _fused_processor(family, attn))}
    if group is not None:
        layout_of(transformer)
        if other := next((path for path in modules if path not in kinds), None):
            raise InputError(
                f"{other} uses {type(modules[other].processor).__name__}, which cannot be split over ranks. Restore "
                "the default processor first (for an IP-Adapter, with pipe.unload_ip_adapter()), or pass no group."
            )
    peers = None if group is None else Peers(group)
    if peers is None and head_ranks != 1:
        raise InputError(f"head_ranks is {head_ranks!r}, but there is no group; pass one, or leave head_ranks out.")
    check_head_ranks(head_ranks, peers.size if peers else 1)
    refuse_other_splitting(transformer)

    unfuse(transformer)
    originals = {path: modules[path].processor for path in kinds}
    sharding = None if peers is None else Sharding(transformer, peers, int(head_ranks), op)
    for path, attn in modules.items():
        if path in kinds:
            across_ranks = None if sharding is None else partial(sharding.attend, path)
            attn.set_processor(kinds[path](precision, deterministic, across_ranks=across_ranks))
        else:
            redirect(attn, path, precision, deterministic)
    hooks = [sharding or transformer.register_forward_pre_hook(check_call, with_kwargs=True)]
    if family.checkpointing_drops_mask:
        hooks += keep_mask(transformer)
    vars(transformer)["_trt_attn_undo"] = _Undo(originals, hooks)
    vars(transformer)["enable_cache"] = partial(enable_cache, transformer)
    place = f"{peers.size} ranks" if peers else "one device"
    log.info("Fused %d attention modules, %d of them with their norm and RoPE, on %s.", len(modules), len(kinds), place)
    return transformer


def unfuse(transformer: Model) -> Model:
    """Undo `fuse`, if it was called, and return the transformer."""
    family_of(transformer, "unfuse")
    if undo := vars(transformer).pop("_trt_attn_undo", None):
        del vars(transformer)["enable_cache"]
        for hook in undo.hooks:
            hook.remove()
        for path, attn in attention_modules(transformer).items():
            restore(attn)
            if isinstance(getattr(attn, "processor", None), FusedProcessor):
                attn.set_processor(undo.processors[path])
    return transformer


def _fused_processor(family: type[Family], attn: Any) -> type[FusedProcessor] | None:
    """The processor that the family declares in place of the module's, if any."""
    processor = getattr(attn, "processor", None)
    if isinstance(processor, FusedProcessor):
        return type(processor)
    kind = family.processors.get(type(processor).__name__)
    return kind if kind and kind.fits(attn) else None
