"""Checksums that show a damaged or edited file. They are XXH128, which keeps up with any disk; SHA-256 does not."""

from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field
from xxhash import xxh128

from trt_attn import progress

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]  # as `xxhsum -H2` prints it


def chunks(file: Path) -> Iterator[bytes]:
    with file.open("rb") as stream:
        while chunk := stream.read(1 << 22):
            yield chunk


def of_file(file: Path, hasher: Any = None) -> str:
    """Return the file's XXH128 digest or, given a `hasher`, that hasher's digest after feeding it the file."""
    hasher = hasher or xxh128()
    size = file.stat().st_size
    task = progress.task(f"Hashing {file.name}", size) if size > 1 << 28 else nullcontext(lambda _: None)
    with task as advance:
        for chunk in chunks(file):
            hasher.update(chunk)
            advance(len(chunk))
    return str(hasher.hexdigest())
