"""diffusers attention processors that run the fused ops. `fuse` installs them.

They call each projection as a module, and count heads by the width that it returns. So LoRAs, quantised
layers and tensor parallelism all keep working.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn

from trt_attn.errors import InputError
from trt_attn.ops.flash_attention import flash_attention
from trt_attn.ops.qk_norm_rope import fused_qk_norm_rope

Rotary = tuple[Tensor, Tensor]  # cos and sin

TEXT_BESIDE_CLIP = 512  # Wan takes the last so many keys for the text's, and those before for CLIP's.
_JOINED = {"qkv": "to_qkv", "txt_qkv": "to_added_qkv"}  # the layers that `fuse_qkv_projections` adds


class AcrossRanks(Protocol):
    """Attention over the tokens of all ranks. `table` is one of the call's rotary tables, and tells calls apart."""

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, masked: bool, table: Tensor) -> Tensor: ...


def projections(attn: nn.Module) -> dict[str, tuple[str, ...]]:
    """The attention module's layers behind each packed input of FusedQKNormRope."""
    own = ("to_qkv_mlp_proj",) if hasattr(attn, "to_qkv_mlp_proj") else ("to_q", "to_k", "to_v")
    text = {"txt_qkv": ("add_q_proj", "add_k_proj", "add_v_proj")} if getattr(attn, "add_q_proj", None) else {}
    return {"qkv": own, **text}


@dataclass(eq=False)
class FusedProcessor:
    NORM: ClassVar[str] = "per_head"
    ROPE: ClassVar[str] = "interleaved"
    NEEDS_TABLES: ClassVar[bool] = True  # If not, a call without them has a norm alone.
    USES_JOINED: ClassVar[bool] = True  # whether diffusers' processor runs the layers that `fuse_qkv_projections` adds

    precision: str | None = None
    deterministic: bool | int = False
    across_ranks: AcrossRanks | None = None

    @classmethod
    def fits(cls, attn: Any) -> bool:
        """Whether the module is as this processor expects. Some classes have other norms in some configurations."""
        return True

    @property
    def op_attributes(self) -> dict[str, Any]:
        return {"precision": self.precision, "deterministic": self.deterministic}

    def project(self, attn: Any, x: Tensor, name: str = "qkv") -> Tensor:
        names = projections(attn)[name]
        if len(names) > 1 and self.USES_JOINED and getattr(attn, "fused_projections", False):
            names = (_JOINED[name],)
        layers = [getattr(attn, each) for each in names]
        return layers[0](x) if len(layers) == 1 else torch.cat([layer(x) for layer in layers], -1)

    def tables(self, rotary: Rotary) -> Rotary:
        """From diffusers', which repeat each column."""
        cos, sin = (table.flatten(0, -2)[:, ::2].float() for table in rotary)
        return cos, sin

    def heads(self, attn: Any) -> tuple[int, int, int]:
        """The module's query heads, its key heads, and the width of a head."""
        return attn.heads, attn.heads, attn.inner_dim // attn.heads

    def norm_weight(self, norm: Any) -> Tensor:
        return _weight(norm)

    def attend(
        self, attn: Any, qkv: Tensor, txt_qkv: Tensor | None, mask: Any, rotary: Any, width: int | None = None
    ) -> Tensor:
        """`width` is that of Q, K and V together, if `qkv` has more columns."""
        if rotary is None and self.NEEDS_TABLES:
            raise InputError("image_rotary_emb is None, but QK-norm and RoPE are one op; pass the model's tables.")
        cos, sin = (None, None) if rotary is None else self.tables(rotary)
        inputs: list[Any] = [qkv, self.norm_weight(attn.norm_q), self.norm_weight(attn.norm_k), cos, sin]
        if txt_qkv is not None:
            inputs += [txt_qkv, self.norm_weight(attn.norm_added_q), self.norm_weight(attn.norm_added_k)]
        width = width or qkv.shape[2]
        heads, kv_heads, head_dim = self.heads(attn)
        group = heads // kv_heads
        own_kv_heads, rest = divmod(width, (group + 2) * head_dim)
        if rest:
            raise InputError(
                f"This rank has {width * group / (group + 2):g} channels of Q, expected whole heads of {head_dim}; "
                f"use a tensor-parallel degree that divides the {kv_heads} heads."
            )
        sizes: dict[str, Any] = {"num_heads": group * own_kv_heads, "num_kv_heads": own_kv_heads, "head_dim": head_dim}
        rope = "none" if rotary is None else self.ROPE
        norm_and_rope: dict[str, Any] = {"eps": attn.norm_q.eps, "norm": self.NORM, "rope": rope}
        q, k, v = fused_qk_norm_rope(*inputs, **self.op_attributes | sizes | norm_and_rope)
        if self.across_ranks is not None:
            return self.across_ranks(q, k, v, mask is not None, rotary[0]).flatten(2)
        return flash_attention(q, k, v, broadcastable(mask, *k.shape[:2]), **self.op_attributes).flatten(2)

    def cross(self, attn: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attention with no RoPE and no mask, over keys that every rank has. Each tensor has its heads side by side."""
        q, k, v = (each.unflatten(2, (attn.heads, -1)) for each in (query, key, value))
        return flash_attention(q, k, v, **self.op_attributes).flatten(2)

    def project_out(self, attn: Any, out: Tensor) -> Tensor:
        return attn.to_out[1](attn.to_out[0](out.contiguous()))  # Some quantised layers need a contiguous input.

    def project_streams(self, attn: Any, out: Tensor, image: Tensor, text: Tensor) -> tuple[Tensor, Tensor]:
        text_out, image_out = out.split([text.shape[1], image.shape[1]], 1)
        return self.project_out(attn, image_out), attn.to_add_out(text_out.contiguous())


class FusedAttnProcessor(FusedProcessor):
    """For the blocks of FLUX.1 and Chroma, and FLUX.2's double ones."""

    def __call__(self, attn: Any, image: Tensor, text: Tensor | None, mask: Any, rotary: Rotary) -> Any:
        if text is None:
            return self.attend(attn, self.project(attn, image), None, mask, rotary)
        out = self.attend(attn, self.project(attn, image), self.project(attn, text, "txt_qkv"), mask, rotary)
        return self.project_streams(attn, out, image, text)


class FusedParallelSelfAttnProcessor(FusedProcessor):
    """For FLUX.2's single blocks, whose one projection gives Q, K, V and then the MLP's input."""

    def __call__(self, attn: Any, x: Tensor, mask: Tensor | None, rotary: Rotary) -> Tensor:
        packed, whole = self.project(attn, x), 3 * attn.inner_dim
        width = packed.shape[2] * whole // (whole + attn.mlp_hidden_dim * attn.mlp_mult_factor)
        mlp = attn.mlp_act_fn(packed[..., width:])
        return attn.to_out(torch.cat([self.attend(attn, packed, None, mask, rotary, width), mlp], -1))


class FusedSelfAttnProcessor(FusedProcessor):
    """For FLUX.3's blocks."""

    def __call__(self, attn: Any, x: Tensor, mask: Tensor | None, rotary: Rotary) -> Tensor:
        return self.project_out(attn, self.attend(attn, self.project(attn, x), None, mask, rotary))


class FusedQwenProcessor(FusedProcessor):
    """For Qwen-Image's blocks, which pass a mask of the text alone."""

    def tables(self, rotary: Rotary) -> Rotary:
        return from_rotations(rotary)

    def __call__(
        self,
        attn: Any,
        image: Tensor,
        encoder_hidden_states: Tensor,
        encoder_hidden_states_mask: Tensor | None,
        attention_mask: None,
        image_rotary_emb: Rotary,
    ) -> tuple[Tensor, Tensor]:
        if attention_mask is not None:
            raise InputError("Qwen-Image takes no attention_mask; pass encoder_hidden_states_mask.")
        text, mask = encoder_hidden_states, encoder_hidden_states_mask
        if mask is not None:
            mask = torch.cat([mask, image.new_ones(image.shape[:2], dtype=torch.bool)], 1)[:, None, None]
        out = self.attend(attn, self.project(attn, image), self.project(attn, text, "txt_qkv"), mask, image_rotary_emb)
        return self.project_streams(attn, out, image, text)


class FusedWanProcessor(FusedProcessor):
    """For Wan's self-attention, and its cross-attention, where the text and CLIP's embeddings each have a softmax."""

    NORM = "across_heads"

    def __call__(self, attn: Any, x: Tensor, context: Tensor | None, mask: None, rotary: Rotary) -> Tensor:
        if context is None:
            return self.project_out(attn, self.attend(attn, self.project(attn, x), None, mask, rotary))
        query, (text, *clip) = attn.norm_q(attn.to_q(x)), self.split_context(attn, context)
        of_clip = []
        for each in clip:
            key, value = _keys_and_values(attn, each, "add_k_proj", "add_v_proj", "to_added_kv")
            of_clip.append(self.cross(attn, query, attn.norm_added_k(key), value))
        key, value = _keys_and_values(attn, text, "to_k", "to_v", "to_kv")
        return self.project_out(attn, sum(of_clip, self.cross(attn, query, attn.norm_k(key), value)))

    def split_context(self, attn: Any, context: Any) -> Sequence[Tensor]:
        """The text, and then any of CLIP's embeddings."""
        if attn.add_k_proj is None:
            return [context]
        return context[:, -TEXT_BESIDE_CLIP:], context[:, :-TEXT_BESIDE_CLIP]


class _OptionalRoPEProcessor(FusedProcessor):
    """For classes in which only some attention modules have RoPE, or an RMS norm."""

    NEEDS_TABLES = USES_JOINED = False

    @classmethod
    def fits(cls, attn: Any) -> bool:
        return type(attn.norm_q).__name__.endswith("RMSNorm")


class FusedZImageProcessor(_OptionalRoPEProcessor):
    def tables(self, rotary: Any) -> Rotary:
        """From a complex number for each pair of channels of each sample's tokens."""
        return rotary.real[:, :, None], rotary.imag[:, :, None]

    def __call__(
        self,
        attn: Any,
        x: Tensor,
        encoder_hidden_states: None = None,
        attention_mask: Any = None,
        freqs_cis: Any = None,
    ) -> Tensor:
        return self.project_out(attn, self.attend(attn, self.project(attn, x), None, attention_mask, freqs_cis))


class FusedKrea2Processor(_OptionalRoPEProcessor):
    """Its key heads are shared, its norms store their weight less one, and its output has a gate."""

    def heads(self, attn: Any) -> tuple[int, int, int]:
        return attn.num_heads, attn.num_kv_heads, attn.head_dim

    def norm_weight(self, norm: Any) -> Tensor:
        return _weight(norm).float() + 1

    def __call__(self, attn: Any, x: Tensor, mask: Tensor | None, rotary: Rotary | None) -> Tensor:
        out = self.attend(attn, self.project(attn, x), None, mask, rotary)
        return self.project_out(attn, out * attn.to_gate(x).sigmoid())


class FusedMiniMaxH3Processor(_OptionalRoPEProcessor):
    ROPE, USES_JOINED = "half", True

    def tables(self, rotary: Rotary) -> Rotary:
        cos, sin = (table[:, : table.shape[1] // 2].float() for table in rotary)
        return cos, sin

    def __call__(self, attn: Any, x: Tensor, rotary: Rotary | None, mask: Tensor | None) -> Tensor:
        return self.project_out(attn, self.attend(attn, self.project(attn, x), None, mask, rotary))


class FusedSD3Processor(_OptionalRoPEProcessor):
    """Like diffusers' processor, it ignores a mask. With no mask and no RoPE, the streams' order does not matter."""

    def __call__(
        self, attn: Any, image: Tensor, encoder_hidden_states: Tensor | None = None, attention_mask: Any = None
    ) -> Any:
        text, qkv = encoder_hidden_states, self.project(attn, image)
        if text is None:
            return self.project_out(attn, self.attend(attn, qkv, None, None, None))
        out = self.attend(attn, qkv, self.project(attn, text, "txt_qkv"), None, None)
        if attn.context_pre_only:
            return self.project_out(attn, out[:, text.shape[1] :]), out[:, : text.shape[1]]
        return self.project_streams(attn, out, image, text)


class FusedHunyuanVideo15Processor(_OptionalRoPEProcessor):
    """diffusers' mask also blanks the padding's queries. Nothing reads their results, so this masks only keys."""

    def __call__(
        self, attn: Any, video: Tensor, encoder_hidden_states: Tensor, attention_mask: Tensor, image_rotary_emb: Rotary
    ) -> tuple[Tensor, Tensor]:
        text, (cos, sin) = encoder_hidden_states, image_rotary_emb
        before = (0, 0, text.shape[1], 0)  # The text does not rotate.
        rotary = nn.functional.pad(cos, before, value=1), nn.functional.pad(sin, before)
        mask = nn.functional.pad(attention_mask.bool(), (0, video.shape[1]), value=True)[:, None, None]
        out = self.attend(attn, self.project(attn, video), self.project(attn, text, "txt_qkv"), mask, rotary)
        return self.project_streams(attn, out, video, text)


def from_rotations(rotations: tuple[Tensor, Tensor]) -> Rotary:
    """Qwen-Image has a complex number for each pair of channels, with the image's before the text's."""
    joint = torch.cat(rotations[::-1])
    return joint.real, joint.imag


def broadcastable(mask: Tensor | None, batch: int, keys: int) -> Tensor | None:
    """diffusers reads a `[B, S]` mask as one over the keys."""
    is_key_mask = isinstance(mask, Tensor) and mask.ndim == 2 and mask.shape == (batch, keys)
    return mask[:, None, None] if mask is not None and is_key_mask else mask


def _keys_and_values(attn: Any, x: Tensor, key: str, value: str, joined: str) -> Sequence[Tensor]:
    if attn.fused_projections:
        return getattr(attn, joined)(x).chunk(2, -1)
    return getattr(attn, key)(x), getattr(attn, value)(x)


def _weight(norm: Any) -> Tensor:
    """The norm is never called, so the hook of sequential offloading would not fetch it."""
    if not norm.weight.is_meta:
        return norm.weight
    from accelerate.utils import align_module_device

    with align_module_device(norm):
        return norm.weight
