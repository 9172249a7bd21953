"""Hands an edit's files from the API to `text_to_image` in a folder, since gRPC and Triton would keep many copies.

The request names only its own subfolder, which no other client of Triton can guess.
"""

import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from trt_attn.errors import InputError

FOLDER = "uploads"  # in the scratch folder of `serve`
FOLDER_VARIABLE = "TRT_ATTN_SPOOL"  # its path, for Triton's models.
PARAMETER = "spooled_uploads"  # of a request to Triton
_NAME_BYTES = 16


@contextmanager
def subfolder(spool: Path) -> Iterator[Path]:
    """Yield a new subfolder of `spool`, which is deleted with its files when the block ends."""
    folder = spool / secrets.token_hex(_NAME_BYTES)
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def write(folder: Path, images: Sequence[bytes], mask: bytes | None) -> None:
    for index, image in enumerate(images):
        (folder / f"image-{index:02}").write_bytes(image)
    if mask is not None:
        (folder / "mask").write_bytes(mask)


def read(parameters: str) -> tuple[list[bytes], bytes | None] | None:
    """The images and the mask that a request's parameters (JSON) name, or None if they name none."""
    if (name := json.loads(parameters or "{}").get(PARAMETER)) is None:
        return None
    if FOLDER_VARIABLE in os.environ and isinstance(name, str) and re.fullmatch("[0-9a-f]+", name):
        folder = Path(os.environ[FOLDER_VARIABLE], name)
        if images := [file.read_bytes() for file in sorted(folder.glob("image-*"))]:
            mask = folder / "mask"
            return images, mask.read_bytes() if mask.exists() else None
    raise InputError(f"The parameter {PARAMETER} is for the OpenAI API alone. Send the file as the input image.")
