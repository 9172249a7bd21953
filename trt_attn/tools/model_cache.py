"""The repositories that `serve` makes for checkpoints and bundles, kept in the cache.

models/NAME-KEY/     one for each source, with its options for `export`
  STATE/             one for each state of the source's files; the others go when no server uses them
    bundle/          only until it has been deployed, so that a failed build need not export again
    repository-KEY/  one for each GPU, TensorRT and set of options for `deploy`

Each step's output appears whole or not at all, so a folder that exists is complete.
"""

import gc
import json
import logging
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock
import torch
from xxhash import xxh128

import trt_attn
from trt_attn import staging
from trt_attn.backends.tensorrt.toolchain import full_tensorrt, lacking_for_tensorrt
from trt_attn.errors import InputError
from trt_attn.families import PIPELINE_KEY, FixedInputFamily, family_for
from trt_attn.formats import components, engines
from trt_attn.formats.bundle import AnyPath, Bundle, is_bundle
from trt_attn.formats.component_index import ComponentIndex
from trt_attn.formats.components import TRANSFORMER, TRANSFORMERS
from trt_attn.formats.paths import pipeline_indexes
from trt_attn.formats.tensor_files import read_json
from trt_attn.lora.file import PEFT_CONFIG
from trt_attn.plugins.cuda.compiler import cache_folder

log = logging.getLogger(__name__)

_TRACED_WITH = ("diffusers", "torch", "transformers")
_BATCH = "1..2"  # A request is one image, which some pipelines run beside its negative prompt.

Options = Mapping[str, Any]


@contextmanager
def cached_repository(model: AnyPath, for_export: Options, for_deploy: Options) -> Iterator[Path]:
    """Yield a repository for a bundle, a checkpoint or a Hub id, made if the cache lacks it. It stays until the end."""
    source = _on_disk(model, for_export.get("variant"))
    is_local = Path(model).expanduser().exists()
    options = source if is_local else model, for_export, for_deploy.get("pipeline")
    if (pipeline := for_deploy.get("pipeline")) is not None:
        from trt_attn.exporter.checkpoint.sources import pipeline_folder

        for_deploy = {**for_deploy, "pipeline": pipeline_folder(pipeline, None, for_export.get("variant"), True)}
    named_files = _named_files(for_export, for_deploy)
    name = re.sub(r"[^\w.-]", "_", (source if is_local else Path(model)).name, flags=re.ASCII)[:60].lstrip(".")
    slot = cache_folder() / "models" / f"{name}-{_key(options)}"
    slot.mkdir(parents=True, exist_ok=True)
    target = None if lacking_for_tensorrt() else full_tensorrt("", "").identity()
    with ExitStack() as in_use:
        with _taking_turns(slot):
            if target and is_bundle(source):
                _build(source, target, for_deploy, only_if_missing=True)
            state = _state(source, named_files)
            (entry := slot / state).mkdir(exist_ok=True)
            in_use.enter_context(staging.in_use(entry))
            repository = entry / f"repository-{_key(target, for_deploy)}"
            if repository.is_dir():
                log.info("Using %s, which an earlier run made.", repository)
            else:
                _remove_unused(slot)
                _make(source, repository, target, for_export, for_deploy)
                if _state(source, named_files) != state:
                    raise InputError(f"The files of {model} changed while they were read. Run this again.")
        yield repository


def slot_of(repository: Path) -> Path:
    """The folder of a cached repository's model. It outlasts new weights, other limits, another GPU and upgrades."""
    return repository.parent.parent


def _make(source: Path, repository: Path, target: Options | None, for_export: Options, for_deploy: Options) -> None:
    bundle = source
    if not is_bundle(source):
        bundle = repository.with_name("bundle")
        if not is_bundle(bundle):
            _export(source, bundle, for_export, for_deploy.get("pipeline"))
        if target:
            _build(bundle, target, for_deploy, only_if_missing=False)
    if not target:
        log.info("Building no engine, since %s.", lacking_for_tensorrt())
    log.info("Deploying to %s.", repository)
    with _without_start_commands():
        trt_attn.deploy(bundle, repository, backend="python", runtime="tensorrt" if target else None, **for_deploy)
    if bundle != source:  # The repository has a copy.
        _remove(bundle)
    gc.collect()
    torch.cuda.empty_cache()  # The server's plan takes whatever this process leaves free.


@contextmanager
def _without_start_commands() -> Iterator[None]:
    """`deploy` tells how to start a server, which `serve` is about to do."""
    advice = logging.getLogger("trt_attn.deployment.advice")
    advice.disabled = True
    try:
        yield
    finally:
        advice.disabled = False


def _export(source: Path, bundle: Path, options: Options, pipeline: AnyPath | None) -> None:
    from trt_attn.exporter.checkpoint import pipeline_files, sources  # The exporter is slow to import.

    located = sources.locate(source, options.get("variant"))
    folder = located.path.parent if pipeline is None else Path(pipeline).expanduser()
    if pipeline is None and not (located.path.name == TRANSFORMER and pipeline_indexes(folder)):
        raise InputError(
            f"{source} has no text encoders or VAE. Give --pipeline a diffusers folder that has them, "
            "or serve the whole pipeline's folder or Hub id."
        )
    files = pipeline_files.whole(folder, located.variant).files  # This refuses an incomplete download.
    parts = {file.parts[0] for file in files}
    if pipeline is None and (more := [name for name in TRANSFORMERS[1:] if name in parts]):
        options = {**options, "components": [*_as_list(options.get("components")), *more]}
    if pipeline is not None and ("components" in options or _learns_calls(folder)):
        options = {**options, "pipeline": folder}
    log.info("Exporting %s.", source)
    trt_attn.export(source, bundle, **options)


def _learns_calls(pipeline: Path) -> bool:
    """Whether `export` needs this pipeline to learn how its transformer is called."""
    if not (file := pipeline / TRANSFORMER / "config.json").is_file():
        return False
    config = read_json(file) | {PIPELINE_KEY: read_json(pipeline_indexes(pipeline)[0]).get("_class_name")}
    return not isinstance(family_for(config), FixedInputFamily)


def _build(bundle: Path, target: Options, options: Options, only_if_missing: bool) -> None:
    graphs = components.graphs(Bundle.open(bundle)).values()
    if not (only_if_missing and all(engines.newest(graph, lambda config: config.matches(target)) for graph in graphs)):
        log.info("Building an engine into %s.", bundle)
        batch = options.get("batch", _BATCH) if Bundle.open(bundle).manifest.is_transformer else options.get("batch")
        trt_attn.build(bundle, size=options.get("size"), batch=batch, frames=options.get("frames"))


def _on_disk(model: AnyPath, variant: str | None) -> Path:
    """The model's folder or file. A Hub id's whole pipeline is downloaded, or brought up to date."""
    if (path := Path(model).expanduser()).exists():
        return Path(os.path.abspath(path))  # noqa: PTH100 (A link into the Hub's cache has the file's name.)
    from trt_attn.exporter.checkpoint import sources

    located = sources.locate(model, variant)
    if located.path.name != TRANSFORMER:
        return located.path
    return sources.pipeline_folder(model, located.path, located.variant, with_weights=True)


def _named_files(for_export: Options, for_deploy: Options) -> list[Path]:
    """The files and folders that the options name."""
    named = [*_as_list(for_export.get("calibration")), for_export.get("config"), for_deploy.get("pipeline")]
    if "lora" in for_export:
        from trt_attn.exporter.checkpoint.lora import Lora
        from trt_attn.exporter.pipeline import split_loras

        for specs in split_loras(_as_list(for_export["lora"])):
            named += [file for lora in map(Lora.parse, specs) for file in (lora.path, lora.path.with_name(PEFT_CONFIG))]
    return [Path(path).expanduser() for path in named if path is not None]


def _state(source: Path, named_files: Iterable[Path]) -> str:
    """A key that changes with any file that the steps read. Any write changes a file's ctime, which nothing resets."""
    roots = [source, *named_files]
    checkpoint = source
    if is_bundle(source):
        index = ComponentIndex.in_folder(source)
        roots += [source / index.source / name for name in index.left_out] if index else []
        checkpoint = source if index else Bundle.open(source).source
    if checkpoint.name == TRANSFORMER:
        roots.append(checkpoint.parent)
    statuses = [(file.resolve(), file.stat()) for root in roots for file in _files_in(root, set())]
    files = [(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for path, status in statuses]
    return _key(files, trt_attn.__version__, [metadata.version(name) for name in _TRACED_WITH])


def _files_in(path: Path, seen: set[Path]) -> Iterator[Path]:
    """In order, through links, and without hidden entries such as .git, or the cache itself."""
    if path.is_file():
        yield path
    elif path.is_dir() and (real := path.resolve()) not in seen and real != cache_folder().resolve():
        seen.add(real)
        for entry in _entries(path):
            if not entry.name.startswith("."):
                yield from _files_in(entry, seen)


def _entries(folder: Path) -> list[Path]:
    """Of a pipeline's folder, only its settings and parts: a log or an image that is saved there changes no model."""
    entries = sorted(folder.iterdir())
    if is_bundle(folder) or not (indexes := pipeline_indexes(folder)):
        return entries
    parts = {TRANSFORMER, *(name for index in indexes for name in read_json(index))}
    return [entry for entry in entries if entry.name in parts or entry.suffix == ".json"]


def _key(*values: Any) -> str:
    return xxh128(json.dumps(values, default=str).encode()).hexdigest()[:20]


def _as_list(value: Any) -> list[Any]:
    return [value] if isinstance(value, str | os.PathLike) else list(value or ())


@contextmanager
def _taking_turns(slot: Path) -> Iterator[None]:
    with ExitStack() as lock:
        try:
            lock.enter_context(staging.locked(slot, wait=False))
        except filelock.Timeout:
            log.info("Waiting for another command, which is preparing this model.")
            lock.enter_context(staging.locked(slot))
        yield


def _remove_unused(slot: Path) -> None:
    """Remove what was made from the source's earlier files, unless a server is using it."""
    for entry in [entry for entry in slot.iterdir() if entry.is_dir() and not entry.name.startswith(staging.PREFIX)]:
        with suppress(filelock.Timeout), staging.locked(entry, wait=False):
            _remove(entry)


def _remove(folder: Path) -> None:
    """It is renamed first, so that a kill leaves no part of it under its name."""
    with staging.scratch_folder(folder.parent) as scratch:
        shutil.rmtree(folder.rename(scratch / folder.name))
