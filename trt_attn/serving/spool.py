"""Hands files between the API and `text_to_image` in a folder: uploads, of which gRPC and Triton would keep many
copies, and previews, which come before the answer.

The request names only its own subfolder, which no other client of Triton can guess.
"""

import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from trt_attn.errors import InputError

FOLDER = "uploads"  # in the scratch folder of `serve`
FOLDER_VARIABLE = "TRT_ATTN_SPOOL"  # its path, for Triton's models.
# Parameters of a request to Triton, each of which names a subfolder.
UPLOADS, PREVIEWS, VIDEO = "spooled_uploads", "spooled_previews", "spooled_video"
_NAME_BYTES = 16


@contextmanager
def subfolder(spool: Path) -> Iterator[Path]:
    """Yield a new subfolder of `spool`, which is deleted with its files when the block ends."""
    folder = spool / secrets.token_hex(_NAME_BYTES)
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        with suppress(OSError):  # Once it is renamed, a model that is still at work can add no file.
            shutil.rmtree(folder.rename(folder.with_suffix(".gone")))


def write(folder: Path, images: Sequence[bytes], mask: bytes | None) -> None:
    for index, image in enumerate(images):
        (folder / f"image-{index:02}").write_bytes(image)
    if mask is not None:
        (folder / "mask").write_bytes(mask)


def named(parameters: Mapping[str, Any], parameter: str) -> Path | None:
    """The subfolder that one of a request's parameters names, or None if the request lacks it."""
    if (name := parameters.get(parameter)) is None:
        return None
    if (folder := _folder(name)) and folder.is_dir():
        return folder
    raise InputError(f"The parameter {parameter} is for the OpenAI API alone. Leave it out.")


def is_withdrawn(parameters: Mapping[str, Any]) -> bool:
    """Whether the API has deleted a request's subfolder, which may be before Triton hears of the cancellation."""
    folders = (_folder(parameters.get(parameter)) for parameter in (UPLOADS, PREVIEWS, VIDEO))
    return any(folder and not folder.is_dir() for folder in folders)


def _folder(name: object) -> Path | None:
    if FOLDER_VARIABLE in os.environ and isinstance(name, str) and re.fullmatch("[0-9a-f]+", name):
        return Path(os.environ[FOLDER_VARIABLE], name)
    return None


def read(folder: Path) -> tuple[list[bytes], bytes | None]:
    """The images and the mask."""
    mask = folder / "mask"
    return [file.read_bytes() for file in sorted(folder.glob("image-*"))], mask.read_bytes() if mask.exists() else None


def write_preview(folder: Path, index: int, pixels: np.ndarray) -> None:
    np.save(folder / "unfinished.npy", pixels)
    (folder / "unfinished.npy").rename(folder / f"preview-{index}.npy")


def read_preview(folder: Path, index: int) -> np.ndarray | None:
    """That preview's pixels, or None if it has not been written yet."""
    file = folder / f"preview-{index}.npy"
    return np.load(file) if file.exists() else None
