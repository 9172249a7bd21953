"""Runs a pipeline with models that have no weights, and records how it calls them."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from trt_attn.exporter.no_weights import SkippingWork, blanked, idle_blocks, map_tensors, zero_weights
from trt_attn.exporter.pipeline.outputs import named_outputs
from trt_attn.families import pipelines
from trt_attn.families.blocks import find_blocks
from trt_attn.formats.components import TRANSFORMERS
from trt_attn.formats.module_call import Arguments

DTYPE = torch.bfloat16  # of the weightless models
VAE_PARTS = ("decoder", "encoder")


@dataclass
class Run:
    """One run of the pipeline: what it was asked for, and the calls that it made."""

    label: str
    variation: int = 0
    batch: int = 1
    height: int = 0
    width: int = 0
    frames: int = 1  # that came out, which a pipeline may have rounded
    text_tokens: int = 0  # the length to which it may pad a prompt
    prompt_tokens: int = 0  # of the longest prompt
    latents: tuple[int, ...] = ()  # the shape that the VAE decoded
    pixels: tuple[int, ...] = ()  # and the shape that it gave
    calls: dict[str, dict[str, list[Arguments]]] = field(default_factory=dict)  # by component, and then by submodule
    outputs_read: dict[str, set[str]] = field(default_factory=dict)  # by component
    results: dict[str, Any] = field(default_factory=dict)  # by component, on the meta device
    hooked: dict[str, str] = field(default_factory=dict)  # by component: a layer on which the pipeline had put a hook

    @property
    def pixels_per_latent(self) -> int:
        return self.pixels[-1] // self.latents[-1] if self.pixels else 1


def is_vae(model: nn.Module) -> bool:
    return all(hasattr(model, name) for name in ("encode", "decode", *VAE_PARTS))


def is_sliced(model: Any) -> bool:
    """Whether the model is a VAE that runs on one image at a time. diffusers cannot slice a decoder's timesteps."""
    return hasattr(model, "use_slicing") and not model.config.get("timestep_conditioning")


def in_dtype(calls: Any, dtype: torch.dtype) -> Any:
    """The calls that a model in `dtype` would get."""
    return map_tensors(calls, lambda x: x.to(dtype) if x.dtype == DTYPE else x)


def record(pipe: Any, models: Mapping[str, Any], run: Run, arguments: Mapping[str, Any], round_trip: bool) -> None:
    """Call the pipeline, and fill `run`. With `round_trip`, a VAE's encoder gets only what its decoder has made."""
    mode = SkippingWork()
    decoded: dict[str, tuple[Tensor, Tensor]] = {}  # latents and pixels
    forms: set[str] = set()
    own_hooks: dict[str, dict[str, int]] = {}

    def save_call(name: str, path: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        if layers := [layer for layer, count in _hooks_in(models[name]).items() if count > own_hooks[name][layer]]:
            run.hooked[name] = layers[0]
        form = repr([name, path, map_tensors((args, kwargs), lambda x: (x.shape, x.dtype), vars)])
        if form not in forms:
            forms.add(form)
            run.calls[name][path].append(map_tensors((args, kwargs), blanked))

    def watch_outputs(name: str, _: nn.Module, __: Any, result: Any) -> Any:
        result = tree_map_only(Tensor, Tensor.detach, result)  # One tensor may be two outputs.
        run.results[name] = tree_map_only(Tensor, lambda x: x.to("meta"), result)
        mode.watch(named_outputs(result), run.outputs_read.setdefault(name, set()))
        return result

    def decode(name: str, latents: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = type(models[name]).decode(models[name], latents, *args, **kwargs)
        decoded[name] = latents, result if isinstance(result, Tensor) else result[0]
        return result

    with ExitStack() as stack, torch.no_grad(), torch.random.fork_rng(devices=[]):
        for name, model in models.items():
            run.calls[name] = {path: [] for path in (VAE_PARTS if is_vae(model) else [""])}
            for path in run.calls[name]:
                hook = partial(save_call, name, path)
                stack.enter_context(model.get_submodule(path).register_forward_pre_hook(hook, with_kwargs=True))
            if is_vae(model):
                model.decode = partial(decode, name)
            else:
                stack.enter_context(idle_blocks(model, find_blocks(model)))
                if name not in TRANSFORMERS:
                    stack.enter_context(model.register_forward_hook(partial(watch_outputs, name)))
            own_hooks[name] = _hooks_in(model)
        with mode:
            pipelines.seeded_outputs(pipe, arguments, 0)
            for name, (latents, pixels) in decoded.items():
                if name == "vae":
                    run.latents, run.pixels = tuple(latents.shape), tuple(pixels.shape)
                if round_trip:
                    forms.clear()
                    run.calls[name]["encoder"].clear()
                    models[name].encode(pixels)


@contextmanager
def weightless(models: Mapping[str, nn.Module]) -> Iterator[None]:
    """Let the models run on the CPU. The libraries' remarks would be about made-up calls, so they are hidden."""
    with ExitStack() as restore, warnings.catch_warnings(action="ignore"), pipelines.no_progress_bars():
        for model in models.values():
            restore.enter_context(zero_weights(model))
        for logger in map(logging.getLogger, ("diffusers", "transformers", pipelines.__name__)):
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield


def _hooks_in(model: nn.Module) -> dict[str, int]:
    layers = (pair for pair in model.named_modules() if pair[0])
    return {path: len(layer._forward_hooks) + len(layer._forward_pre_hooks) for path, layer in layers}
