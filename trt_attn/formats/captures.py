"""The arguments with which a pipeline called its transformer at one step or at all of them.

They are for `compare --inputs`, and for `export --calibration` and `--more-examples`. The file is safetensors. Its
metadata holds the arguments as JSON, with `{"tensor": NAME}` in place of each tensor.
"""

import inspect
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from numbers import Integral
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from xxhash import xxh128

from trt_attn import staging
from trt_attn.errors import InputError
from trt_attn.formats import digests
from trt_attn.formats.bundle import CALLS, AnyPath, Bundle, is_bundle
from trt_attn.formats.nested import Value, decoded, encoded
from trt_attn.formats.paths import checkpoint_files
from trt_attn.formats.routes import CLASS
from trt_attn.formats.schema import Document
from trt_attn.skipping.forecast import TIMESTEP

log = logging.getLogger(__name__)

_ADVICE = "Make one in Python: with trt_attn.capture(pipe, FILE): pipe(prompt)"
_CACHE = re.compile(r"(diffusers\.models\.transformers\.\w+):(\w*Cache\w*)")


class CaptureMetadata(Document):
    HEADER: ClassVar = {"format": "trt-attn-capture", "format_version": "1"}

    arguments: dict[str, Value]  # of the first call
    later_calls: list[dict[str, Value]] = []


@contextmanager
def capture(pipeline: Any, file: AnyPath, *, step: int | Literal["all"] = 0) -> Iterator[None]:
    """Run a pipeline inside this block, and its transformer's inputs at `step`, counted from 0, are saved to `file`.

    `pipeline` may also be the transformer. Of the two calls that guidance makes in a step, the first is saved.
    With `step="all"`, every call in the block is saved when it ends, however many prompts it runs.
    Raises InputError if `file` belongs to a model, or if the block ends before that step.
    """
    module = getattr(pipeline, "transformer", pipeline)
    path = Path(file).expanduser()
    if not isinstance(module, nn.Module):
        raise InputError(f"capture got a {type(pipeline).__name__}; pass a diffusers pipeline, or its transformer.")
    if step != "all" and (not isinstance(step, Integral) or step < 0):
        raise InputError(f'step is {step!r}; use a whole number from 0, or "all".')
    staging.check_outputs({"capture": path}, {"a model": _model_files(pipeline, path)})
    second = getattr(pipeline, "transformer_2", None)  # Wan 2.2 runs the later steps on it.
    with _all_steps(module, second, path) if step == "all" else _one_step(module, second, path, step):
        yield


@contextmanager
def _one_step(module: nn.Module, second: object, path: Path, step: int) -> Iterator[None]:
    timesteps: list[Tensor] = []

    def watch(called: nn.Module, *hook_args: Any) -> None:
        arguments = _by_name(called, *hook_args)
        time = torch.as_tensor(next(arguments[name] for name in TIMESTEP if arguments.get(name) is not None)).cpu()
        # The branches of guidance may differ in their batch.
        if len(timesteps) <= step and not (timesteps and torch.equal(timesteps[-1], time.unique())):
            timesteps.append(time.unique())
            if len(timesteps) > step:
                _save(arguments, path)
                if called is second:
                    log.warning("Step %d ran on transformer_2, so replay %s on that model's bundle.", step, path)

    with ExitStack() as hooks:
        for transformer in (module, second):
            if isinstance(transformer, nn.Module):
                hooks.enter_context(transformer.register_forward_pre_hook(watch, with_kwargs=True))
        yield
    if len(timesteps) <= step:
        ran = "1 step" if len(timesteps) == 1 else f"{len(timesteps)} steps"
        raise InputError(
            f"Step {step} was not captured, since the transformer ran {ran}. "
            "Run the pipeline inside the block, and choose an earlier step."
        )


@contextmanager
def _all_steps(module: nn.Module, second: object, path: Path) -> Iterator[None]:
    calls = _Calls()
    with module.register_forward_pre_hook(lambda *hook_args: calls.add(_by_name(*hook_args)), with_kwargs=True):
        yield
    if not calls.layouts:
        raise InputError("Nothing was captured, since the transformer did not run. Run the pipeline inside the block.")
    calls.save(path)
    if isinstance(second, nn.Module):
        log.warning("%s has only the calls of transformer. For the other model, capture pipe.transformer_2.", path)


def parameters_of(model: nn.Module) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(model.forward).parameters


def _by_name(called: nn.Module, positional: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    arguments = dict(zip(parameters_of(called), positional, strict=False)) | keywords
    if all(arguments.get(name) is None for name in TIMESTEP):
        raise InputError(f"{type(called).__name__} got no timestep; pass a diffusers pipeline, or its transformer.")
    return arguments


def _model_files(pipeline: Any, path: Path) -> Iterator[Path]:
    """The files that the pipeline may have come from. It keeps no list, so any weights or bundle at `path` count."""
    if folder := getattr(getattr(pipeline, "config", None), "_name_or_path", None):
        yield from (file for file in checkpoint_files(Path(folder)) if file.suffix != ".safetensors")
    if not path.is_file():
        return
    for name in (path, path.resolve()):
        if is_bundle(name.parent):
            yield from Bundle.open(name.parent).files()
    with suppress(SafetensorError), safe_open(path, "pt") as file:
        if (file.metadata() or {}).get("format") != CaptureMetadata.HEADER["format"]:
            yield path


class _Calls:
    """The captured calls. A tensor that an argument repeats across calls, such as prompt embeddings, is stored once."""

    def __init__(self) -> None:
        self.layouts: list[dict[str, Any]] = []
        self._tensors: dict[str, Tensor] = {}
        self._keys: dict[tuple[Any, ...], str] = {}

    def add(self, arguments: Mapping[str, Any]) -> None:
        saved = {name: _opened(value) for name, value in arguments.items() if name != "return_dict"}
        self.layouts.append({name: encoded(name, value, self._keep) for name, value in saved.items()})

    def save(self, path: Path) -> None:
        first, *later = self.layouts
        layouts = {"arguments": json.dumps(first)} | ({"later_calls": json.dumps(later)} if later else {})
        with staging.whole_file(path) as file:
            save_file(self._tensors, file, CaptureMetadata.HEADER | layouts)

    def _keep(self, name: str, value: Tensor) -> str:
        copy = value.detach().cpu().clone(memory_format=torch.contiguous_format)
        identity = name, copy.dtype, copy.shape, xxh128(copy.reshape(-1).view(torch.uint8).numpy().data).digest()
        key = self._keys.setdefault(identity, f"{name}#{len(self._tensors)}" if name in self._tensors else name)
        self._tensors[key] = copy
        return key


def _opened(value: Any) -> Any:
    """`value`, with a dict in place of each of diffusers' K/V caches. A cache may hold one for each layer."""
    if _CACHE.fullmatch(name := f"{type(value).__module__}:{type(value).__name__}"):
        return {CLASS: name} | _opened(vars(value))
    if isinstance(value, Mapping):
        return {key: _opened(item) for key, item in value.items()}
    return [*map(_opened, value)] if isinstance(value, list) else value


def _closed(value: Any) -> Any:
    """The inverse of `_opened`. A file names only classes of diffusers' caches, whose code does not run."""
    if isinstance(value, list):
        return [*map(_closed, value)]
    if not isinstance(value, dict):
        return value
    entries = {key: _closed(item) for key, item in value.items()}
    if CLASS not in entries:
        return entries
    match, kind = _CACHE.fullmatch(str(name := entries.pop(CLASS))), None
    with suppress(ImportError):
        kind = match and getattr(import_module(match[1]), match[2], None)
    if not isinstance(kind, type):
        raise InputError(f"A capture holds a {name}, which is no cache of the installed diffusers. {_ADVICE}")
    cache: Any = object.__new__(kind)
    vars(cache).update(entries)
    return cache


def store_calls(calls: Sequence[Mapping[str, Any]], folder: Path) -> str:
    """Keep calls of the whole transformer in its new bundle, and return the file's digest."""
    stored = _Calls()
    for call in calls:
        stored.add(call)
    stored.save(folder / CALLS)
    return digests.of_file(folder / CALLS)


def stored_calls(bundle: Bundle) -> list[dict[str, Any]]:
    """A small call of each kind that the export learned, the smallest first. Raises InputError if they are damaged."""
    if not (file := bundle.path / CALLS).is_file() or digests.of_file(file) != bundle.manifest.source.calls:
        raise InputError(f"{file} is missing, or has changed since the export. Copy the bundle again, or export again.")
    return list(read_calls(file))


def _save(arguments: Mapping[str, Any], path: Path) -> None:
    calls = _Calls()
    calls.add(arguments)
    calls.save(path)


def read_capture(path: Path) -> dict[str, Any]:
    """The first call's arguments, by name. Raises InputError if the file is not a whole capture."""
    return next(read_calls(path))


def read_calls(path: Path) -> Iterator[dict[str, Any]]:
    """Yield each call's arguments by name, reading lazily. Raises InputError if the file is not a whole capture."""
    if not path.is_file():
        raise InputError(f"{path} is not a file of captured inputs. {_ADVICE}")

    def tensor(name: str) -> Tensor:
        if name not in file.keys():  # noqa: SIM118
            raise InputError(f"{path} is damaged: arguments names a tensor {name!r} that it lacks. {_ADVICE}")
        return file.get_tensor(name).clone()

    try:
        with safe_open(path, "pt") as file:
            content: dict[str, Any] = file.metadata() or {}
            if content.get("format") != CaptureMetadata.HEADER["format"] and "arguments" not in content:
                raise InputError(f"{path} holds other tensors, not captured inputs. {_ADVICE}")
            for key in ("arguments", "later_calls"):
                with suppress(KeyError, ValueError):  # The check below names what is wrong.
                    content[key] = json.loads(content[key])
            metadata = CaptureMetadata.from_content(content, path, _ADVICE)
            for arguments in (metadata.arguments, *metadata.later_calls):
                yield {name: _closed(decoded(value, tensor)) for name, value in arguments.items()}
    except SafetensorError as error:
        raise InputError(f"{path} is damaged, or is not a file of captured inputs ({error}). {_ADVICE}") from error
