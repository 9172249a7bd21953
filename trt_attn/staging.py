"""Output that appears whole or not at all, and destroys nothing.

For a file that the user names, call `check_outputs` before the work and write inside `whole_file` after it.
"""

import errno
import fcntl
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from trt_attn.errors import InputError, RequirementError

PREFIX = ".trt-attn-partial-"
_MAX_LINKS = 40  # as in Linux

AnyPath = str | os.PathLike[str]


def check_outputs(
    outputs: Mapping[str, AnyPath | None], inputs: Mapping[str, Iterable[Path]] | None = None
) -> dict[str, Path]:
    """Check the files that a command will write, and return those that were given, by option.

    `inputs` has the files that the command reads, by option or by a description such as "the bundle". Raises InputError
    if an output cannot be written, or is the same file as an input or another output, under any name.
    """
    paths = {option: Path(path).expanduser() for option, path in outputs.items() if path is not None}
    taken = {_file_id(file): owner for owner, files in (inputs or {}).items() for file in files}
    for option, path in paths.items():
        check_writable(path)
        if _rename_target(path) is None and not path.is_file():  # Several reports may go to one pipe or device.
            continue
        if (owner := taken.setdefault(_file_id(path), option)) != option:
            clash = f"{owner} and {option} both name {path}" if owner.startswith("-") else f"{path} is part of {owner}"
            raise InputError(f"{clash}; give {option} another name.")
    return paths


def check_writable(path: Path) -> None:
    """Raises InputError unless `whole_file` can write `path`. A pipe is not opened, since that would end its reader."""
    try:
        if path.is_dir() or path.is_socket():
            raise InputError(f"{path} is a {'folder' if path.is_dir() else 'socket'}; give a file name.")
        if target := _rename_target(path):
            target.parent.mkdir(parents=True, exist_ok=True)
            with scratch_folder(target.parent):
                pass
        elif not os.access(path, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    except OSError as error:
        raise InputError(f"Cannot write {path} ({error.strerror}); choose another folder.") from error


def check_folder(folder: Path, kind: str, is_of_kind: bool) -> None:
    """Raises InputError unless `folder` is new, empty or already of the kind that is about to be written."""
    if folder.is_dir():
        others = sorted(entry.name for entry in folder.iterdir() if not entry.name.startswith(PREFIX))
        if others and not is_of_kind:
            raise InputError(f"{folder} is not {kind}, and holds {others[0]!r}. Choose a new or empty folder.")
    elif os.path.lexists(folder):
        raise InputError(f"{folder} exists and is not a folder. Choose a new or empty folder.")


def check_space(folder: Path, needed: int, what: str, remedy: str = "Free some space") -> None:
    """Raises RequirementError, naming `what`, if the disk of `folder` has fewer than `needed` bytes free."""
    if needed > (free := shutil.disk_usage(folder).free):
        raise RequirementError(
            f"{what} needs {needed / 1e9:.1f} GB, but its disk has {free / 1e9:.1f} GB free. "
            f"{remedy}, or choose a folder on another disk."
        )


@contextmanager
def whole_file(path: Path, follow_symlinks: bool = True) -> Iterator[Path]:
    """Yield a temporary file to write, whose content goes to `path` if the block succeeds.

    A symlink, a pipe or a device is written through, and stays what it is. Without `follow_symlinks` the name itself
    is replaced: that is for a bundle's own files, where a link may lead to a file that others share.
    """
    target = _rename_target(path) if follow_symlinks else path
    if target:
        target.parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(target.parent) as folder:
            yield folder / path.name
            (folder / path.name).replace(target)
    else:
        with tempfile.TemporaryDirectory(prefix="trt-attn-") as name:
            file = Path(name, "output.tmp")
            yield file
            with file.open("rb") as content, path.open("ab") as stream:
                shutil.copyfileobj(content, stream)


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yield a hidden folder to fill and then rename. It is removed on exit or, after a kill, by a later run."""
    for leftover in parent.glob(f"{PREFIX}*"):
        with suppress(OSError, RequirementError), locked(leftover, wait=False):
            if any(leftover.iterdir()):  # An empty one may be too new to have its lock yet.
                shutil.rmtree(leftover)
    folder = parent / f"{PREFIX}{uuid.uuid4().hex[:12]}"
    folder.mkdir()
    try:
        with locked(folder):
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def locked(folder: Path, wait: bool = True) -> Iterator[None]:
    """Hold an exclusive lock on the folder itself, so that no lock file is left in it. It ends with the process.

    Raises RequirementError if the file system cannot lock, and without `wait`, filelock.Timeout if the lock is held.
    """
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            acquired = filelock.lock_descriptor(descriptor, blocking=wait)
        except OSError as error:
            raise RequirementError(
                f"Cannot lock {folder} ({error.strerror}), so two commands could overwrite each other there. "
                "Mount its file system with support for flock, or work on a local disk and copy the result."
            ) from error
        if not acquired:
            raise filelock.Timeout(str(folder))
        yield
    finally:
        os.close(descriptor)


@contextmanager
def in_use(folder: Path) -> Iterator[None]:
    """Hold a shared lock on the folder, so that `locked` does not get it. Any number of readers may hold one."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with suppress(OSError):  # Where the file system cannot lock, `locked` refuses in any case.
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield
    finally:
        os.close(descriptor)


def _rename_target(path: Path) -> Path | None:
    """The regular file at the end of any symlinks, which need not exist yet. None for what must be opened instead."""
    for _ in range(_MAX_LINKS):
        if not path.is_symlink():
            return path if path.is_file() or not path.exists() else None
        if path.parent.resolve().is_relative_to("/proc"):  # an open descriptor, such as a redirected /dev/stdout
            return None
        path = path.parent / path.readlink()
    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), str(path))


def _file_id(path: Path) -> object:
    """A key that is equal for all names of one file."""
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino
