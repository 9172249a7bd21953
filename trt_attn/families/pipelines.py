"""Loading and calling diffusers' two kinds of pipeline in one way. FLUX.3 has only the modular kind."""

import inspect
import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trt_attn.errors import InputError
from trt_attn.families.weightless import weightless_model
from trt_attn.skipping.model import follow_scheduler

log = logging.getLogger(__name__)

# A language model that rewrites the prompt. Its caption's length cannot be checked beforehand, so it is left out.
UPSAMPLER = "prompt_upsampler"
_MODULAR_OUTPUTS = ("videos", "images", "audio", "sampling_rate")
_USUAL_STEPS = 50  # for a modular pipeline that has no default


def pipeline_class(name: str) -> Any:
    """Import a pipeline class quietly: the import warns of image processors, which a prompt alone never needs."""
    import diffusers
    from transformers.utils import logging as output

    level = output.get_verbosity()
    output.set_verbosity_error()
    try:
        kind = getattr(diffusers, name, None)
    finally:
        output.set_verbosity(level)
    if not (isinstance(kind, type) and issubclass(kind, diffusers.DiffusionPipeline | diffusers.ModularPipeline)):
        raise InputError(f"diffusers {diffusers.__version__} has no pipeline {name}.")
    return kind


@contextmanager
def no_progress_bars() -> Iterator[None]:
    """Hide the bars that diffusers and transformers show as they load."""
    import diffusers
    import transformers

    with ExitStack() as restore:
        for output in (diffusers.utils.logging, transformers.utils.logging):
            if output.is_progress_bar_enabled():
                output.disable_progress_bar()
                restore.callback(output.enable_progress_bar)
        yield


def load_pipeline(
    kind: Any,
    folder: Path,
    transformer: nn.Module | None,
    dtype: torch.dtype | Mapping[str, torch.dtype],
    variant: str | None,
    **given: Any,
) -> Any:
    """A pipeline of that diffusers class around `transformer` and the parts `given`. The rest come from `folder`.

    `dtype` may be a dict by part, with a `default`.
    """
    parts = {"transformer": transformer, **given}
    if _is_modular(kind):
        pipe = _load_modular(kind, folder, parts, dtype, variant)
    else:
        logging.getLogger("diffusers.pipelines.pipeline_utils").addFilter(_is_not_about_our_transformer)
        pipe = kind.from_pretrained(folder, **parts, dtype=dtype, variant=variant, use_safetensors=True)
    if transformer is not None:
        follow_scheduler(transformer, pipe)
    return pipe


def _load_modular(
    kind: Any, folder: Path, parts: dict[str, Any], dtype: torch.dtype | Mapping[str, torch.dtype], variant: str | None
) -> Any:
    pipe = _modular_without_parts(kind, folder)
    for name in (name for name in _needed_parts(pipe, folder) if name not in parts):
        # The index may name other repositories, and `load_components` would only warn of a part that fails.
        place = {"pretrained_model_name_or_path": str(folder), "subfolder": name, "revision": None}
        weights = list((folder / name).glob("*.safetensors"))
        own_variant = variant if any(f".{variant}" in file.name for file in weights) else None
        own_dtype = dtype.get(name, dtype["default"]) if isinstance(dtype, Mapping) else dtype
        settings = {"dtype": own_dtype, "use_safetensors": True} if weights else {}
        if not (folder / name).is_dir():
            raise InputError(f"{folder} has no {name} folder. Download the whole pipeline.")
        parts[name] = pipe.get_component_spec(name).load(**place, variant=own_variant, **settings)
    pipe.update_components(**parts)
    return pipe


def _is_not_about_our_transformer(record: logging.LogRecord) -> bool:
    """diffusers warns that a loaded transformer is not of the class that it stands in for."""
    message = record.getMessage()
    return not (message.startswith("Expected types for transformer") and "trt_attn." in message)


def load_without_weights(kind: Any, folder: Path, transformer: nn.Module) -> Any:
    """With its tokenizers, to check a call that another process will run. `transformer` needs only a `config`."""
    files = (*folder.glob("*/*.safetensors"), *folder.glob("*/*.onnx"))
    heavy = {file.parent.name for file in files} | {"transformer"}
    if _is_modular(kind):
        pipe = _modular_without_parts(kind, folder)
        for name in (name for name in _needed_parts(pipe, folder) if name not in heavy):
            place = {"pretrained_model_name_or_path": str(folder), "subfolder": name, "revision": None}
            pipe.update_components(**{name: pipe.get_component_spec(name).load(**place)})
    else:
        parts = dict.fromkeys(heavy)
        if takes(kind, "num_frames") and "vae" in parts:  # HunyuanVideo 1.5's pipeline cannot be made without one.
            config = json.loads((folder / "vae/config.json").read_bytes())
            parts["vae"] = weightless_model(config["_class_name"], config, torch.float32)
        with no_progress_bars():
            pipe = kind.from_pretrained(folder, **parts)
    pipe.transformer = transformer
    return pipe


def check_configs(folder: Path) -> None:
    """Raises InputError for a text encoder's or a VAE's config.json that its library rejects. It reads no weights."""
    import diffusers
    import transformers

    for file in folder.glob("*/config.json"):
        config = json.loads(file.read_bytes())
        try:
            if "_class_name" in config:
                with torch.device("meta"):
                    getattr(diffusers, config["_class_name"]).from_config(config)
            elif "model_type" in config:
                transformers.AutoConfig.from_pretrained(file.parent, trust_remote_code=False)
        except Exception as error:  # Those of diffusers and transformers share no base class.
            raise InputError(f"{file.parent.name}/{file.name}: {error}") from error


def is_spare_transformer(name: str, folder: Path) -> bool:
    """Whether a modular pipeline's part is a transformer for another task, which users need not download."""
    return name.startswith("transformer_") and not name.endswith("_2") and not (folder / name).is_dir()


def _needed_parts(pipe: Any, folder: Path) -> list[str]:
    return [name for name in pipe.pretrained_component_names if not is_spare_transformer(name, folder)]


def _modular_without_parts(kind: Any, folder: Path) -> Any:
    blocks = kind(pretrained_model_name_or_path=str(folder)).blocks
    if UPSAMPLER in blocks.sub_blocks:
        log.warning("Prompts are encoded as they are given, without the pipeline's prompt upsampler.")
        del blocks.sub_blocks[UPSAMPLER]
    _hide_progress(blocks)
    return kind(blocks, str(folder))


def keywords(pipe: Any) -> set[str]:
    """Those that a call of the pipeline takes."""
    if _is_modular(type(pipe)):
        return {each.name for each in pipe.blocks.inputs}
    return set(inspect.signature(pipe.__call__).parameters)


@cache
def defaults(kind: Any) -> dict[str, Any]:
    """The keywords of a class of pipeline, each with its default or None. Cached, since a server asks per request."""
    if _is_modular(kind):
        return {field.name: field.default for field in kind().blocks.inputs if field.name}
    parameters = inspect.signature(kind.__call__).parameters.values()
    return {item.name: None if item.default is item.empty else item.default for item in parameters}


def takes(kind: Any, keyword: str) -> bool:
    return keyword in defaults(kind)


def default_steps(pipe: Any) -> int:
    if _is_modular(type(pipe)):
        workflows = getattr(pipe.blocks, "_workflow_map", None) or ()
        blocks = pipe.blocks.get_workflow("text2image") if "text2image" in workflows else pipe.blocks
        return next(each.default for each in blocks.inputs if each.name == "num_inference_steps") or _USUAL_STEPS
    return inspect.signature(pipe.__call__).parameters["num_inference_steps"].default


def run_seeded(pipe: Any, arguments: Mapping[str, Any], seed: int) -> Any:
    """The pipeline's first image or video, as an array of floats from 0 to 1. See `seeded_outputs`."""
    return next(iter(seeded_outputs(pipe, arguments, seed).values()))[0]


def seeded_outputs(pipe: Any, arguments: Mapping[str, Any], seed: int) -> dict[str, Any]:
    """The pipeline's outputs by name, with the pixels first. This seeds PyTorch's global generator.

    `guidance_scale` also works for a pipeline with a guider, and `callback_on_step_end` for one that lacks it.
    """
    torch.manual_seed(seed)  # A stochastic scheduler draws from it.
    generator = torch.Generator().manual_seed(seed)  # on the CPU, so that every GPU starts from the same noise
    rest = dict(arguments)
    is_modular = _is_modular(type(pipe))
    with ExitStack() as changes:
        has_guider = getattr(pipe, "guider", None) is not None
        scale = rest.pop("guidance_scale", None) if is_modular or has_guider else None
        if has_guider and scale is not None:
            changes.callback(setattr, pipe, "guider", pipe.guider)
            pipe.guider = pipe.guider.new(guidance_scale=scale)
        lacks_callback = is_modular or not takes(type(pipe), "callback_on_step_end")
        if lacks_callback and (callback := rest.pop("callback_on_step_end", None)):
            changes.enter_context(_calling_back(pipe, callback))
        result = pipe(**rest, generator=generator, output_type="np")
    if not is_modular:
        return dict(result)
    return {name: result.get(name) for name in _MODULAR_OUTPUTS if result.get(name) is not None}


def _is_modular(kind: type) -> bool:
    return hasattr(kind, "default_blocks_name")


def _hide_progress(blocks: Any) -> None:
    """A modular pipeline's own `set_progress_bar_config` does not reach a loop inside nested blocks."""
    if hasattr(blocks, "set_progress_bar_config"):
        blocks.set_progress_bar_config(disable=True)
    for each in blocks.sub_blocks.values():
        _hide_progress(each)


@contextmanager
def _calling_back(pipe: Any, callback: Any) -> Iterator[None]:
    """After each of the scheduler's steps. The callback cannot change the latents."""
    scheduler = pipe.scheduler

    def step(prediction: Tensor, time: Tensor, *more: Any, **keywords: Any) -> Any:
        result = type(scheduler).step(scheduler, prediction, time, *more, **keywords)
        callback(pipe, scheduler.step_index - 1, time, {"latents": result[0]})
        return result

    scheduler.step = step
    try:
        yield
    finally:
        del scheduler.step
