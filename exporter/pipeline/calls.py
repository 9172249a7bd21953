"""Learns how a pipeline calls its components, by running it at two sizes with models that have no weights."""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from trt_attn.errors import InputError, first_line
from trt_attn.exporter.pipeline.outputs import named_outputs
from trt_attn.exporter.pipeline.source import SourcePipeline
from trt_attn.families import Family, pipelines
from trt_attn.families.base import TEXT
from trt_attn.formats.components import TRANSFORMER, TRANSFORMERS
from trt_attn.formats.module_call import Arguments

_DTYPE = torch.bfloat16  # of the weightless models
_VAE_PARTS = ("decoder", "encoder")
_FRAMES = 9  # These are three latent frames. The VAE's calls for any later one are like those for the third.
_PROMPTS = ("a red boat on a lake", "a cat", "a small green house under a tall tree, seen from far away")
_SKIPPED = {
    *(functional.linear, functional.embedding, functional.scaled_dot_product_attention),
    *(functional.conv1d, functional.conv2d, functional.conv3d),
}


@dataclass
class Run:
    """One run of the pipeline, and the calls that it made."""

    batch: int
    height: int
    width: int
    max_sequence_length: int
    text_tokens: int = 0  # that the transformer got
    pixels_per_latent: int = 1
    calls: dict[str, dict[str, list[Arguments]]] = field(default_factory=dict)  # by component, and then by submodule
    outputs_read: dict[str, set[str]] = field(default_factory=dict)  # by component
    results: dict[str, Any] = field(default_factory=dict)  # by component


def is_vae(model: nn.Module) -> bool:
    return all(hasattr(model, name) for name in ("encode", "decode", *_VAE_PARTS))


def learn_calls(source: SourcePipeline, family: Family) -> Sequence[Run]:
    """A small run and a larger one. Every size differs between them, each by a ratio of its own.

    Raises InputError if diffusers cannot run the pipeline.
    """
    models = {name: _with_zero_weights(source.model(name, _DTYPE)) for name in (TRANSFORMER, *source.models)}
    runs = Run(2, 2 * family.patch, 3 * family.patch, 64), Run(3, 5 * family.patch, 4 * family.patch, 80)
    try:
        with _quiet(), source.files.readable() as folder:
            kind = pipelines.pipeline_class(source.files.class_name)
            pipe = pipelines.load_pipeline(kind, folder, dtype=_DTYPE, variant=None, **models)
            pipe.set_progress_bar_config(disable=True)
            for run in runs:
                _record(pipe, models, run, needs_image=kind.__name__ not in family.pipelines)
    except Exception as error:  # The errors of diffusers and transformers share no base class.
        raise InputError(
            f"diffusers cannot run the {source.files.class_name} in {source.files.folder} ({first_line(error)}), so "
            "its components' calls are unknown. Export it without --components."
        ) from error
    return runs


def with_values(call: Arguments) -> Arguments:
    """The call, with seeded random numbers in place of the zeros that weightless models gave it."""
    generator = torch.Generator().manual_seed(0)
    return tree_map_only(
        Tensor, lambda x: torch.randn(x.shape, generator=generator).to(x.dtype) if x.is_meta else x, call
    )


def in_dtype(calls: Any, dtype: torch.dtype) -> Any:
    """The calls that a model in `dtype` would get."""
    return tree_map_only(Tensor, lambda x: x.to(dtype) if x.dtype == _DTYPE else x, calls)


def _record(pipe: Any, models: Mapping[str, Any], run: Run, needs_image: bool) -> None:
    mode = _Weightless()
    decoded: list[tuple[Tensor, Tensor]] = []  # latents and pixels

    def save_call(calls: list[Arguments], _: nn.Module, args: Any, kwargs: Any) -> None:
        calls.append(tree_map_only(Tensor, _saved, (args, kwargs)))

    def watch_outputs(name: str, _: nn.Module, __: Any, result: Any) -> Any:
        run.results[name] = result = tree_map_only(Tensor, Tensor.detach, result)  # One tensor may be two outputs.
        mode.watch(named_outputs(result), run.outputs_read.setdefault(name, set()))
        return result

    def measure_text(_: nn.Module, __: Any, kwargs: Any) -> None:
        run.text_tokens = max(run.text_tokens, kwargs[TEXT].shape[1])

    def decode(vae: Any, latents: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = type(vae).decode(vae, latents, *args, **kwargs)
        decoded.append((latents, result[0]))
        return result

    with ExitStack() as hooks, torch.no_grad(), torch.random.fork_rng(devices=[]), mode:
        for name, model in models.items():
            if name in TRANSFORMERS:
                hooks.enter_context(model.register_forward_pre_hook(measure_text, with_kwargs=True))
                continue
            run.calls[name] = {path: [] for path in (_VAE_PARTS if is_vae(model) else [""])}
            for path, calls in run.calls[name].items():
                hook = partial(save_call, calls)
                hooks.enter_context(model.get_submodule(path).register_forward_pre_hook(hook, with_kwargs=True))
            if is_vae(model):
                model.decode = partial(decode, model)
            else:
                hooks.enter_context(model.register_forward_hook(partial(watch_outputs, name)))
        arguments = _arguments(pipe, run, needs_image)
        try:
            pipelines.run_seeded(pipe, arguments | {"prompt": list(_PROMPTS[: run.batch])}, 0)
        except ValueError:  # FLUX.3 takes one prompt at a time.
            pipelines.run_seeded(pipe, arguments | {"prompt": _PROMPTS[0], "num_images_per_prompt": run.batch}, 0)
        # Other pipelines share the VAE through `from_pipe`, so its encoder gets whatever its decoder can make.
        for name in [name for name, model in models.items() if is_vae(model)]:
            latents, pixels = decoded[-1]
            run.pixels_per_latent = pixels.shape[-1] // latents.shape[-1]
            run.calls[name]["encoder"].clear()
            models[name].encode(pixels)


def _arguments(pipe: Any, run: Run, needs_image: bool) -> dict[str, Any]:
    import PIL.Image

    arguments: dict[str, Any] = {
        "height": run.height,
        "width": run.width,
        "max_area": run.height * run.width,
        "num_frames": _FRAMES,
        "num_inference_steps": 2,
        "max_sequence_length": run.max_sequence_length,
    }
    if needs_image:
        picture = PIL.Image.new("RGB", (2 * run.width, 2 * run.height))
        arguments |= dict.fromkeys(("image", "mask_image", "control_image"), picture)
        if pipe.transformer.config.get("pos_embed_seq_len"):  # Wan's model of a first and a last frame needs both.
            arguments["last_image"] = arguments["image"]
    return {key: value for key, value in arguments.items() if key in pipelines.keywords(pipe)}


def _saved(tensor: Tensor) -> Tensor:
    return tensor.to("meta") if tensor.is_floating_point() and not tensor.any() else tensor.clone()


def _with_zero_weights(model: nn.Module) -> nn.Module:
    """Make each parameter a view of a single zero, so that the model is on the CPU and takes no memory."""
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            zeros = torch.zeros((), dtype=parameter.dtype).expand(parameter.shape)
            setattr(module, name, nn.Parameter(zeros, requires_grad=False))
    return model


class _Weightless(TorchFunctionMode):
    """Gives zeros for the costly operations without computing them, and notes which watched tensors are used."""

    def __init__(self) -> None:
        super().__init__()
        self._watched: dict[int, tuple[Any, str, set[str]]] = {}  # Holding the tensor keeps its id from being reused.

    def watch(self, outputs: Mapping[str, Any], used: set[str]) -> None:
        """Add an output's name to `used` when an operation takes it."""
        self._watched |= {id(x): (x, name, used) for name, x in outputs.items() if isinstance(x, Tensor)}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for argument in tree_leaves((args, kwargs)):
            if id(argument) in self._watched:
                _, name, used = self._watched[id(argument)]
                used.add(name)
        if func not in _SKIPPED:
            return func(*args, **kwargs or {})
        args, kwargs = tree_map_only(Tensor, lambda x: x.to("meta"), (args, kwargs or {}))
        return torch.zeros_like(func(*args, **kwargs), device="cpu")


@contextmanager
def _quiet() -> Iterator[None]:
    """The libraries' remarks would be about these made-up calls, such as a prompt that is cut short."""
    with ExitStack() as restore, warnings.catch_warnings(action="ignore"), pipelines.no_progress_bars():
        for logger in map(logging.getLogger, ("diffusers", "transformers", pipelines.__name__)):
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield
