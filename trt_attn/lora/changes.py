"""The changes that a layer's tensors describe, before the layer is matched to the model's tensors."""

from collections.abc import Iterator
from dataclasses import dataclass

from trt_attn.errors import InputError
from trt_attn.lora.deltas import Delta, Whole, factorised
from trt_attn.lora.keys import Parts
from trt_attn.lora.source import Source
from trt_attn.lora.updates import KohyaDora, PeftDora, Replacement, Update

_DORAS: dict[str, type[Update]] = {"lora_magnitude_vector": PeftDora, "dora_scale": KohyaDora}


@dataclass(frozen=True)
class Change:
    kind: type[Update]
    origin: Source  # one of its tensors, for messages
    delta: Delta
    to_bias: bool = False
    factors: Delta | None = None  # Their alpha and rank scale `delta`. Whole differences have neither.
    alpha: Source | None = None
    magnitudes: Source | None = None


def changes_of(layer: Parts) -> Iterator[Change]:
    """Yield the changes that a layer's tensors describe. Raises InputError if a tensor belongs to none."""
    parts = dict(layer)
    for kind, roles in ((Replacement, ("weight", "bias")), (Update, ("diff", "diff_b"))):
        for role, to_bias in zip(roles, (False, True), strict=True):
            if stored := parts.pop(role, None):
                yield Change(kind, stored, Whole(stored), to_bias)
    alpha = parts.pop("alpha", None)
    parts.pop("reshape_weight", None)  # The factors' shapes say the same.
    origin = parts.get("up") or next(iter(parts.values()), None)
    if origin and (delta := factorised(parts)):
        role = next((name for name in _DORAS if name in parts), "")
        if bias := parts.pop("up_bias", None):
            if role:
                raise InputError(f"{bias} is a bias of a DoRA, which PEFT does not define. Download the LoRA again.")
            yield Change(Update, bias, Whole(bias), True, delta, alpha)
        yield Change(_DORAS.get(role, Update), origin, delta, False, delta, alpha, parts.pop(role, None))
    if leftovers := list(parts.values()):
        raise InputError(f"{leftovers[0]} does not go with its layer's other tensors. Download the LoRA again.")
