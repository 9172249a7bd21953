"""What `tune` has done so far, on disk, so that it can resume."""

import hashlib
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import filelock
import torch

from trt_attn import staging
from trt_attn.errors import InputError


def name_for(key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()[:24]


class Workspace:
    """A folder of results, each of which is tensors and plain values under a key."""

    def __init__(self, folder: Path, inputs: object) -> None:
        """The results in `folder` are kept only if they came from the same `inputs`."""
        self.folder = folder / name_for(inputs)
        for other in folder.glob("*"):
            if other.is_dir() and other != self.folder:
                shutil.rmtree(other)
        self.is_resumed = self.folder.exists()
        self.folder.mkdir(parents=True, exist_ok=True)

    def __contains__(self, key: object) -> bool:
        return self._file(key).exists()

    def __getitem__(self, key: object) -> Any:
        return torch.load(self._file(key), map_location="cpu", weights_only=True)

    def __setitem__(self, key: object, value: Any) -> None:
        with staging.whole_file(self._file(key)) as file:
            torch.save(value, file)

    def remember(self, key: object, compute: Callable[[], Any]) -> Any:
        if key not in self:
            self[key] = compute()
        return self[key]

    def _file(self, key: object) -> Path:
        return self.folder / f"{name_for(key)}.pt"


@contextmanager
def folder_beside(output: Path) -> Iterator[Path]:
    """The hidden folder for the work on `output`. Raises InputError if another `tune` is using it."""
    output = output.resolve()
    folder = output.with_name(f".{output.name}.trt-attn-tuning")
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(staging.locked(folder, wait=False))
        except filelock.Timeout as error:
            raise InputError(f"Another tune is writing {output}. Wait for it, or choose another folder.") from error
        try:
            yield folder
        finally:
            if folder.is_dir() and not any(folder.iterdir()):
                folder.rmdir()
