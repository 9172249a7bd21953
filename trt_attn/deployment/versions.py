"""Choosing which of a repository's versions is served, and which are kept."""

import logging
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import filelock

from trt_attn import staging
from trt_attn.errors import InputError
from trt_attn.formats import model_config
from trt_attn.formats import repository as layout
from trt_attn.formats.bundle import AnyPath
from trt_attn.formats.repository import CONFIG, MODELS, TEXT_TO_IMAGE, TRANSFORMER, Deployment

log = logging.getLogger(__name__)


def rollback(repository: AnyPath, *, to: int | None = None) -> int:
    """Serve the version `to`, by default the one that the current version replaced. Returns its number.

    A running server changes over as after a `deploy`. No version is deleted, so `to` may also be a newer one.
    Raises `TrtAttnError` if there is no such version, or its records are damaged. The repository is then unchanged.
    """
    folder = Path(repository).expanduser()
    stored = layout.stored_versions(folder)
    with layout.staged(folder) as scratch, staging.locked(folder):
        version = _replaced(folder, stored) if to is None else to
        if type(version) is not int or version not in stored:
            raise InputError(f"{folder} has no version {version!r}. Give --to one of: {', '.join(map(str, stored))}.")
        deployment = Deployment.read(folder / TRANSFORMER / str(version))
        chosen = layout.model_versions(folder, version)
        for model, number in chosen.items():
            Deployment.read(folder / model / str(number))
            config = layout.with_edits(folder, model, model_config.read(folder / model / str(number) / CONFIG))
            (scratch / model).write_text(model_config.as_text(model_config.pinned(config, [number])))
        for model in chosen:
            (scratch / model).replace(folder / model / CONFIG)
    log.info("%s now serves version %d. A running server changes over once it has loaded it.", folder, version)
    if TEXT_TO_IMAGE not in chosen and layout.versions(folder / TEXT_TO_IMAGE):
        log.warning("That version has no %s, so trt-attn serve will make no images.", TEXT_TO_IMAGE)
    if deployment.tensorrt:
        log.info("Its engine loads only in TensorRT %s, on %s.", deployment.tensorrt, deployment.gpu)
    return version


def _replaced(folder: Path, stored: list[int]) -> int:
    current = layout.served_version(folder)
    assert current is not None
    if recorded := Deployment.read(folder / TRANSFORMER / str(current)).replaced:
        return recorded
    others = ", ".join(str(version) for version in stored if version != current)
    remedy = f"Give --to one of: {others}." if others else "Deploy another first."
    raise InputError(f"{folder} serves version {current}, and has none before it. {remedy}")


def prune(repository: AnyPath, *, keep: int) -> list[int]:
    """Delete all but the `keep` newest versions. Returns the numbers of those that were deleted.

    The served version stays too, and so do the one that `rollback` would take and any that a server has loaded.
    Raises `TrtAttnError` if the records of a version that stays are damaged. The repository is then unchanged.
    """
    folder = Path(repository).expanduser()
    if type(keep) is not int or keep < 1:
        raise InputError(f"--keep is {keep!r}; use a whole number of 1 or more.")
    layout.stored_versions(folder)
    # The first lock waits for a deploy, which reads the old versions. The files go only once both are released.
    with layout.staged(folder) as scratch:
        with staging.locked(folder / TRANSFORMER), staging.locked(folder), ExitStack() as locks:
            stored = layout.stored_versions(folder)
            served = layout.served_version(folder)
            previous = Deployment.read(folder / TRANSFORMER / str(served)).replaced
            kept = {*stored[-keep:], *(version for version in stored if version in (served, previous))}
            loaded = _loaded(folder, locks)
            kept_loaded = {int(path.name) for path in loaded if path.parent.name == TRANSFORMER} - kept
            needed = loaded | _folders_of(folder, kept | kept_loaded)
            for path in _version_folders(folder):  # `transformer` first, so that each version that remains is whole.
                if path not in needed:
                    path.rename(scratch / f"{path.parent.name}.{path.name}")
        freed = _own_bytes(scratch)
    deleted = sorted({*stored} - kept - kept_loaded)
    for version in sorted(kept_loaded):
        log.info("Version %d stays, since a server has it loaded.", version)
    if deleted:
        log.info("Deleted version %s, which freed %.1f GB.", ", ".join(map(str, deleted)), freed / 1e9)
    else:
        log.info("No version was deleted.")
    return deleted


def _version_folders(folder: Path) -> list[Path]:
    return [folder / model / str(number) for model in MODELS for number in layout.versions(folder / model)]


def _loaded(folder: Path, locks: ExitStack) -> set[Path]:
    """The version folders that a server holds. The others are locked, so that none starts to load meanwhile."""
    loaded = set()
    for path in _version_folders(folder):
        try:
            locks.enter_context(staging.locked(path, wait=False))
        except filelock.Timeout:
            loaded.add(path)
    return loaded


def _folders_of(folder: Path, versions: Iterable[int]) -> set[Path]:
    """Those that the versions need, and those that a Triton without `serve` would load."""
    pairs = [pair for version in versions for pair in layout.model_versions(folder, version).items()]
    pairs += [(model, number) for model in MODELS if (number := layout.served_version(folder, model))]
    return {folder / model / str(number) for model, number in pairs}


def _own_bytes(folder: Path) -> int:
    """The size of the files that have no name outside the folder."""
    statuses = [path.lstat() for path in folder.rglob("*") if not path.is_dir()]
    names = Counter((status.st_ino, status.st_nlink, status.st_size) for status in statuses)
    return sum(size for (_, links, size), count in names.items() if count == links)
