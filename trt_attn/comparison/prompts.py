"""Reads a file of prompts."""

import codecs
from pathlib import Path

from trt_attn.errors import InputError
from trt_attn.staging import AnyPath


def read_prompts(file: AnyPath) -> list[str]:
    """The file's lines that are not blank. Raises InputError if there is none, or if the file is not Unicode text."""
    path = Path(file).expanduser()
    content = path.read_bytes()
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell writes it
    try:
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 at byte {error.start}. Save it as UTF-8, one prompt a line.") from error
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save it as that, one prompt a line.")
    if not (prompts := [line.strip() for line in text.splitlines() if line.strip()]):
        raise InputError(f"{path} has no prompts. Write one a line.")
    return prompts
