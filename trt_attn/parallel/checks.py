"""What a fused model refuses before each call, and what its ranks must agree on."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trt_attn.errors import InputError
from trt_attn.families import FAMILIES, Family, family_for
from trt_attn.families.attention import FusedProcessor
from trt_attn.families.base import IMAGE, TEXT
from trt_attn.families.blocks import block_lists_of
from trt_attn.families.flux3 import REFERENCE
from trt_attn.families.layout import RESIDUALS, Layout
from trt_attn.parallel.digests import weight_differences
from trt_attn.parallel.gradients import MOST_TRAINED_DIFFERENCE, WholeGradients, trainable
from trt_attn.parallel.peers import CallInfo, Peers, summary
from trt_attn.parallel.redirect import is_redirected
from trt_attn.parallel.ring import needs_gradient

_ATTENTION = re.compile("Attention|Attn")
# These hooks decide from a rank's own tokens whether to skip blocks, so the ranks would diverge.
_ADAPTIVE_CACHES = {"fbc_leader_block_hook": "FirstBlockCache", "sea_cache_leader_block": "SeaCache"}
# Each rank may have computed these itself, on another kind of GPU, so they are compared within a relative error.
# Rounding stays far below it, and another prompt or seed gives about 1.
_COMPUTED: tuple[str, ...] = (IMAGE, TEXT, "pooled_projections", "encoder_hidden_states_image", REFERENCE)
_COMPUTED += tuple(f"{name}[0]" for name in RESIDUALS)
_MOST_DIFFERENCE = 0.1
_MOST_COMPARED = 2**23  # elements of one tensor
_MOST_WEIGHT_DIFFERENCE = 0.01  # Above one step of bf16, by which a LoRA merged on another kind of GPU may differ.
_WEIGHT_SHARES = 17  # A prime, so that each share has every kind of layer of the repeated blocks.


def family_of(model: object, call: str = "fuse") -> type[Family]:
    """The family of the model's class or of a base class. Raises InputError unless one is a diffusers transformer."""
    for kind in type(model).__mro__:
        with suppress(InputError):
            return type(family_for({"_class_name": kind.__name__}))
    raise InputError(
        f"{call} got a {type(model).__name__}, expected a transformer of diffusers, such as FluxTransformer2DModel. "
        "For a pipeline, pass pipe.transformer; for a compiled model, the one that was given to torch.compile."
    )


def layout_of(model: object) -> Layout:
    """Raises InputError if the model's family does not say where its tokens are."""
    if (layout := family_of(model).layout) is None:
        split = ", ".join(name for name, family in FAMILIES.items() if family.layout)
        raise InputError(f"A {type(model).__name__} cannot be split over ranks, only {split}. Fuse it without a group.")
    return layout


def attention_modules(model: nn.Module, prefix: str = "") -> dict[str, Any]:
    """By path, the innermost modules that have a processor, or a class with attention in its name."""
    found: dict[str, Any] = {}
    for name, child in model.named_children():
        if hasattr(child, "processor"):
            found[prefix + name] = child
        elif inner := attention_modules(child, f"{prefix}{name}."):
            found |= inner
        elif _ATTENTION.search(type(child).__name__):
            found[prefix + name] = child
    return found


def refuse_other_splitting(model: Any) -> None:
    if getattr(getattr(model, "_parallel_config", None), "context_parallel_config", None) is not None:
        raise InputError(
            "The model already has diffusers' context parallelism, whose ranks the fused ops would not reach. "
            "Leave that out, and pass the group to fuse."
        )


def check_call(model: Any, _: tuple[Any, ...], arguments: Mapping[str, Any]) -> None:
    """Raise InputError if the fused ops cannot run this call. Runs each time: other code may swap the processors."""
    refuse_other_splitting(model)
    replaced = {path: attn for path, attn in attention_modules(model).items() if not is_redirected(attn)}
    for path, attn in replaced.items():
        if not isinstance(processor := getattr(attn, "processor", attn), FusedProcessor):
            raise InputError(
                f"{path} now uses {type(processor).__name__}, not the fused ops. "
                "Call trt_attn.fuse again, or unfuse to run without them."
            )
    if not replaced:
        return
    if (mode := arguments.get("kv_cache_mode")) is not None:
        raise InputError(
            f"kv_cache_mode is {mode!r}, but the model's processors keep no K/V cache. Make the pipeline that sets "
            "those first, and then call fuse."
        )
    mask = _with_options(arguments).get("attention_mask")
    if not isinstance(mask, Tensor | None):
        raise InputError(f"attention_mask is a {type(mask).__name__}; pass a torch.Tensor.")


def agree_on_call(peers: Peers, model: Any, given: Mapping[str, Any], settings: CallInfo) -> None:
    """Raise on every rank unless all run the same model in the same way, on the same inputs."""
    call = type(model).__name__
    like = given.get(IMAGE)
    peers.agree(call, like, lambda: ({**_describe(peers, model, given), **settings}, None))
    compared = {name: x for name, x in sorted(_tensors(given).items()) if "[" not in name or name in _COMPUTED}
    local = {name: _some_rows(x).to(given[IMAGE].device) for name, x in compared.items()}
    of_rank_0 = {name: peers.broadcast(x) for name, x in local.items()}

    def compare() -> tuple[CallInfo, None]:
        for name in local:
            if _differs(local[name], of_rank_0[name], name in _COMPUTED):
                raise InputError(
                    f"{name} holds other values on rank {peers.rank} than on rank 0, but the ranks share one sample. "
                    "Pass every rank the same whole inputs: the same prompt and settings, and the same seed."
                )
        return {}, None

    peers.agree(call, like, compare)


class WeightAgreement:
    """Raises on every rank unless the ranks hold the same weights, judged by a sample of each weight's values.

    Reading all of a large model's weights takes the host milliseconds. So once the ranks have agreed, and while the
    number of weights stays the same, each call checks only the next of `_WEIGHT_SHARES` shares of them. Another
    checkpoint or LoRA changes some weights in every share.
    """

    def __init__(self, peers: Peers, gradients: WholeGradients) -> None:
        self._peers, self._gradients = peers, gradients
        self._agreed_count: int | None = None
        self._share = 0

    def check(self, model: Any, device: torch.device) -> None:
        """Compare the ranks' weights. Call this after `agree_on_call`, which has compared their number."""
        named = list(model.named_parameters())
        self._share = (self._share + 1) % _WEIGHT_SHARES
        weights = dict(named[self._share :: _WEIGHT_SHARES] if len(named) == self._agreed_count else named)
        limits = [
            MOST_TRAINED_DIFFERENCE if self._gradients.is_trained(weight) else _MOST_WEIGHT_DIFFERENCE
            for weight in weights.values()
        ]
        differ = weight_differences(self._peers, weights, device) > torch.tensor(limits, device="cpu")
        self._agreed_count = None if differ.any() else len(named)
        if differ.any():
            rank, index = differ.nonzero()[0].tolist()
            raise InputError(
                f"{list(weights)[index]} holds other values on rank {rank} than on rank 0, but the ranks run one "
                "model. Load the same checkpoint and LoRAs on each, seed them alike before you add an adapter, and "
                "take the same optimizer steps."
            )


def _describe(peers: Peers, model: Any, given: Mapping[str, Any]) -> CallInfo:
    check_call(model, (), given)
    for name in layout_of(model).required:
        if not isinstance(given.get(name), Tensor):
            raise InputError(f"{name} is a {type(given.get(name)).__name__}; pass a torch.Tensor.")
    device = given[IMAGE].device
    peers.check_device(device)
    tensors = _tensors(given)
    for name, x in tensors.items():
        if name.endswith("_mask") and x.device != device:
            raise InputError(f"{name} is on {x.device} and {IMAGE} on {device}; move them to one device.")
    block_lists = [model.get_submodule(name) for name in block_lists_of(model)]
    blocks = [block_list[0] for block_list in block_lists if block_list]
    for hook in (hook for block in blocks for hook in getattr(getattr(block, "_diffusers_hook", None), "hooks", ())):
        if hook in _ADAPTIVE_CACHES:
            raise InputError(
                f"{_ADAPTIVE_CACHES[hook]} would skip different blocks on each rank; call disable_cache()."
            )
    for sharing in (ranks for block in blocks for ranks in _tensor_parallel_ranks(block)):
        if len(both := sorted({*sharing} & {*dist.get_process_group_ranks(peers.group)})) > 1:
            raise InputError(
                f"Ranks {both} split the heads by tensor parallelism, so they cannot also split the tokens. "
                "Give fuse the mesh's other dimension, mesh.get_group(name), or no group."
            )

    arguments = _with_options(given)
    info: dict[str, Any] = {name: summary(x) for name, x in tensors.items()}
    info |= {
        name: value
        for name, value in arguments.items()
        if isinstance(value, int | float | str) and name != "return_dict"
    }
    cache = getattr(model, "_cache_config", None)
    return info | {
        "the model's dtype": str(model.dtype),
        "the model's blocks": [len(block_list) for block_list in block_lists],
        "the model's width": model.proj_out.in_features,
        "img_shapes": str(given.get("img_shapes")),
        "the LoRAs": _active_loras(model),
        "the number of weights": sum(1 for _ in model.parameters()),
        "the cache": cache and [type(cache).__name__, *(x for x in vars(cache).values() if isinstance(x, int | float))],
        "autocast": torch.is_autocast_enabled(device.type) and str(torch.get_autocast_dtype(device.type)),
        "the weights that require a gradient": len(trainable(model)),
        "the inputs that require one": [name for name, x in tensors.items() if needs_gradient([x])],
    }


def _with_options(given: Mapping[str, Any]) -> dict[str, Any]:
    return {**given, **(given.get("joint_attention_kwargs") or {}), **(given.get("attention_kwargs") or {})}


def _tensors(given: Mapping[str, Any]) -> dict[str, Tensor]:
    arguments = _with_options(given)
    arguments |= {f"{name}[{index}]": x for name in RESIDUALS for index, x in enumerate(given.get(name) or ())}
    return {name: x for name, x in arguments.items() if isinstance(x, Tensor)}


def _tensor_parallel_ranks(block: Any) -> Iterator[list[int]]:
    """Tensor parallelism cuts an output projection by its inputs. FSDP, which may share our ranks, cuts by rows."""
    for weight in block.parameters():
        for axis, placement in enumerate(getattr(weight, "placements", ())):
            if getattr(placement, "dim", None) == 1:
                yield dist.get_process_group_ranks(weight.device_mesh.get_group(axis))


def _active_loras(model: Any) -> list[tuple[str, float]]:
    """The name and the largest scale of each active LoRA."""
    scales: dict[str, float] = {}
    for layer in model.modules() if getattr(model, "peft_config", None) else ():
        if isinstance(getattr(layer, "scaling", None), dict) and not layer.disable_adapters:
            for name in layer.scaling.keys() & layer.active_adapters:
                scales[name] = max(scales.get(name, 0), float(layer.scaling[name]), key=abs)
    return sorted(scales.items())


def _some_rows(x: Tensor) -> Tensor:
    rows = torch.atleast_2d(x.detach()).flatten(0, -2)
    return rows[:: rows.numel() // _MOST_COMPARED + 1]


def _differs(ours: Tensor, first: Tensor, roughly: bool) -> bool:
    if roughly:
        return bool(((ours.float() - first).norm(dim=1) > _MOST_DIFFERENCE * first.float().norm(dim=1)).any())
    return not torch.allclose(ours.float(), first.float(), rtol=1e-5, atol=0, equal_nan=True)
