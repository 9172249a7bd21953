"""What several families have in common: the fused attention, the rotary tables and the two token streams."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trt_attn.errors import InputError
from trt_attn.exporter.families.base import Shapes, Stage, StageModule
from trt_attn.exporter.options import op_attributes
from trt_attn.families.attention import Rotary, projections
from trt_attn.families.base import IMAGE, TEXT
from trt_attn.formats.manifest import ExportOptions
from trt_attn.ops import FusedQKNormRope
from trt_attn.ops.contract import Spec
from trt_attn.ops.flash_attention import flash_attention
from trt_attn.ops.torch_ops import call

JOINT = "joint_states"  # the text, and then the image
PER_SAMPLE = Spec("fp32", ("batch",))
_TOKENS = {TEXT: "text_tokens", IMAGE: "image_tokens", JOINT: "tokens"}


def project(attn: nn.Module, x: Tensor, name: str = "qkv") -> Tensor:
    """One product for several layers. The exporter joins their weights once, in the bundle."""
    layers = [getattr(attn, each) for each in projections(attn)[name]]
    if len(layers) == 1:
        return layers[0](x)
    bias = None if layers[0].bias is None else torch.cat([each.bias for each in layers])
    return nn.functional.linear(x, torch.cat([each.weight for each in layers]), bias)


class ExportProcessor:
    """FLUX's attention over text and image tokens, joined or apart, in the form that is traced.

    Its `cos` and `sin` have one column for each pair of channels, where diffusers repeats each.
    """

    def __init__(self, options: ExportOptions) -> None:
        self.op_attributes = op_attributes(options)

    def __call__(self, attn: Any, image: Tensor, text: Tensor | None, mask: Any, rotary: Rotary) -> Any:
        if text is None:
            return self.attend(attn, project(attn, image), None, mask, rotary)
        out = self.attend(attn, project(attn, image), project(attn, text, "txt_qkv"), mask, rotary)
        text_out, image_out = out.split([text.shape[1], image.shape[1]], 1)
        return attn.to_out[0](image_out), attn.to_add_out(text_out)

    def attend(
        self, attn: Any, qkv: Tensor, txt_qkv: Tensor | None, mask: Any, rotary: Rotary, **attributes: Any
    ) -> Tensor:
        inputs = [qkv, attn.norm_q.weight, attn.norm_k.weight, *rotary]
        if txt_qkv is not None:
            inputs += [txt_qkv, attn.norm_added_q.weight, attn.norm_added_k.weight]
        heads = {"num_heads": attn.heads, "num_kv_heads": attn.heads, "head_dim": attn.inner_dim // attn.heads}
        q, k, v = call(FusedQKNormRope(**heads, eps=attn.norm_q.eps, **attributes, **self.op_attributes), inputs)
        return self.attention(q, k, v, mask).flatten(2)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, mask: Any) -> Tensor:
        return flash_attention(q, k, v, mask, **self.op_attributes)

    def cross(self, attn: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attention with no RoPE and no mask. Each tensor has its heads side by side."""
        q, k, v = (each.unflatten(2, (attn.heads, -1)) for each in (query, key, value))
        return flash_attention(q, k, v, **self.op_attributes).flatten(2)


def fused_block(blocks: nn.ModuleList, processor: object, function: Callable[..., Any]) -> StageModule:
    """The module that is traced for every block of a list."""
    if not blocks:
        return StageModule(function)
    for module in blocks[0].modules():
        if hasattr(module, "set_processor"):
            module.set_processor(processor)  # type: ignore[operator]
    return StageModule(function, block=blocks[0])


def block_stages(
    model: Any, name: str, traced: StageModule, streams: dict[str, Spec], conditions: dict[str, Spec]
) -> list[Stage]:
    """A stage for each block in the list `name`. It reads `streams` and `conditions`, and writes `streams`."""
    paths = [f"{name}.{index}" for index in range(len(model.get_submodule(name)))]
    return [Stage(path, "block", traced, streams | conditions, streams) for path in paths]


def embeddings(traced: StageModule, inputs: dict[str, Spec], outputs: Mapping[str, tuple[str, Spec]]) -> Stage:
    """The first stage. `outputs` gives the module that makes each, and its spec."""
    producers = {name: producer for name, (producer, _) in outputs.items()}
    return Stage(
        "embeddings", "embeddings", traced, inputs, {name: each[1] for name, each in outputs.items()}, producers
    )


def stream(dtype: str, width: int, *names: str) -> dict[str, Spec]:
    return {name: Spec(dtype, ("batch", _TOKENS[name], width)) for name in names}


def as_one_stream(blocks: list[Stage], dtype: str, width: int) -> list[Stage]:
    """Those stages, after one that puts the text before the image and before one that takes the image out again."""
    if not blocks:
        return []
    join = StageModule(lambda _, text, image: torch.cat([text, image], 1))
    split = StageModule(lambda _, text, joint: joint[:, text.shape[1] :])
    return [
        Stage("join_streams", "glue", join, stream(dtype, width, TEXT, IMAGE), stream(dtype, width, JOINT)),
        *blocks,
        Stage("split_streams", "glue", split, stream(dtype, width, TEXT, JOINT), stream(dtype, width, IMAGE)),
    ]


def head_stage(traced: StageModule, model: Any, dtype: str, temb: Spec) -> Stage:
    sample = Spec(dtype, ("batch", "image_tokens", model.proj_out.out_features))
    return Stage("proj_out", "head", traced, stream(dtype, model.inner_dim, IMAGE) | {"temb": temb}, {"sample": sample})


def table_specs(config: Any, tokens: str = "tokens") -> dict[str, Spec]:
    axes, head_dim = list(config.axes_dims_rope), config.attention_head_dim
    if sum(axes) != head_dim or any(size % 2 for size in axes):
        raise InputError(f"axes_dims_rope is {axes}; config.json needs even sizes that add up to {head_dim}.")
    return dict.fromkeys(("cos", "sin"), Spec("fp32", (tokens, head_dim // 2)))


def input_specs(config: Any, dtype: str, **others: Spec) -> dict[str, Spec]:
    """The inputs that every image model starts with."""
    streams = stream(dtype, config.in_channels, IMAGE) | stream(dtype, config.joint_attention_dim, TEXT)
    return streams | others | {"timestep": PER_SAMPLE}


def id_specs(config: Any) -> dict[str, Spec]:
    axes = len(config.axes_dims_rope)
    return {"img_ids": Spec("fp32", ("image_tokens", axes)), "txt_ids": Spec("fp32", ("text_tokens", axes))}


def rotary_tables(ids: Tensor, axes: Sequence[int], theta: float) -> Rotary:
    """diffusers' float64 cos and sin to fp32 accuracy, without float64, which TensorRT lacks.

    Each frequency is split into 11 leading bits, whose product with a whole position is exact, and a small rest.
    """
    exact = np.concatenate([theta ** (-np.arange(0, size, 2) / size) for size in axes])
    fraction, exponent = np.frexp(exact)
    leading = np.ldexp(np.round(fraction * 2048) / 2048, exponent)
    axis = np.repeat(np.arange(len(axes)), [size // 2 for size in axes])
    positions = ids.index_select(1, torch.tensor(axis.tolist()))
    a, b = (positions * torch.tensor(part.tolist()) for part in (leading, exact - leading))
    return a.cos() * b.cos() - a.sin() * b.sin(), a.sin() * b.cos() + a.cos() * b.sin()


def joint_tables(pos_embed: Any, txt_ids: Tensor, img_ids: Tensor) -> Rotary:
    return rotary_tables(torch.cat([txt_ids, img_ids]), pos_embed.axes_dim, pos_embed.theta)


def observed_tables(rotary: Rotary) -> dict[str, Tensor]:
    """Our tables from diffusers', which repeat each column."""
    return {name: table.flatten(0, -2)[:, ::2] for name, table in zip(("cos", "sin"), rotary, strict=True)}


def depth(shapes: Shapes, name: str) -> int:
    indices = (key.removeprefix(f"{name}.").partition(".")[0] for key in shapes if key.startswith(f"{name}."))
    return 1 + max((int(index) for index in indices if index.isdecimal()), default=-1)


def infer_streams(shapes: Shapes, image: str, text: str) -> dict[str, Any]:
    """The configuration that follows from the layers that embed the two streams."""
    (width, channels), head_dim = shapes[f"{image}.weight"], shapes["transformer_blocks.0.attn.norm_q.weight"][0]
    return {
        "in_channels": channels,
        "joint_attention_dim": shapes[f"{text}.weight"][1],
        "attention_head_dim": head_dim,
        "num_attention_heads": width // head_dim,
        "num_layers": depth(shapes, "transformer_blocks"),
    }


def infer_flux(shapes: Shapes) -> dict[str, Any]:
    config, outputs = infer_streams(shapes, "x_embedder", "context_embedder"), shapes["proj_out.weight"][0]
    config["num_single_layers"] = depth(shapes, "single_transformer_blocks")
    return config | ({"out_channels": outputs} if outputs != config["in_channels"] else {})
