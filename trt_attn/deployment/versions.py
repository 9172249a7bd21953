"""Choosing which of a repository's versions is served."""

import logging
from pathlib import Path

from trt_attn import staging
from trt_attn.errors import InputError
from trt_attn.formats import model_config
from trt_attn.formats import repository as layout
from trt_attn.formats.bundle import AnyPath
from trt_attn.formats.repository import CONFIG, TEXT_TO_IMAGE, TRANSFORMER, Deployment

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
