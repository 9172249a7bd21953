"""Video jobs on disk, each in a folder of its own. Several servers may share them.

A server holds a lock on each unfinished job's folder, and only it writes there. The lock ends with the process, so an
unfinished job whose folder is free was interrupted. Every method blocks on the disk.
"""

import hashlib
import logging
import math
import os
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from trt_attn import staging
from trt_attn.errors import InputError, RequirementError
from trt_attn.formats.video_job import VideoJob

log = logging.getLogger(__name__)

VIDEO, THUMBNAIL = "video.mp4", "thumbnail.webp"
_RECORD, _REFERENCE = "job.json", "reference"
_ID = re.compile(r"video_[0-9a-f]{48}")  # the time in nanoseconds, so that they sort by age, and 128 random bits
_STORE_NAME = re.compile(r"[0-9a-f]{32}")
_LEAST_BYTES = 2**20  # that a finished job counts for, which also bounds the number of failed ones


@dataclass(frozen=True)
class Retention:
    """Where finished videos are kept, for how long, and up to what size in all."""

    folder: Path
    hours: float
    gib: float

    @classmethod
    def of_options(cls, folder: staging.AnyPath | None, hours: float, gib: float) -> "Retention":
        """Raises InputError for a bad value."""
        for option, value in {"--video-hours": hours, "--video-gib": gib}.items():
            if type(value) not in (int, float) or not 0 < value < math.inf:
                raise InputError(f"{option} is {value!r}; use a number above 0.")
        if folder is None:  # Not in the repository, which may be read-only, and where Triton loads every folder.
            folder = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "trt-attn", "videos")
        return cls(Path(os.path.expanduser(folder)).absolute(), hours, gib)  # noqa: PTH111 (a user may have no home)

    @property
    def most_bytes(self) -> int:
        return int(self.gib * 2**30)


class _Finished(NamedTuple):
    expires_at: float
    size: int


class Store:
    def __init__(self, folder: Path, retention: Retention) -> None:
        self.folder, self.retention = folder, retention
        self._finished: dict[str, _Finished] = {}  # Those never change, so each is read once.

    @classmethod
    def of_server(cls, home: Path, key: str | None, retention: Retention) -> "Store":
        """Servers share their jobs only if they have the same key, and model's folder. Nothing is written yet."""
        name = hashlib.sha256(os.fsencode(home.resolve()) + b"\0" + (key or "").encode()).hexdigest()[:32]
        return cls(retention.folder / name, retention)

    def create(self) -> None:
        """Make the folder, and clear expired jobs from those beside it. Raises RequirementError if that fails."""
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            self.folder.chmod(0o700)
            with staging.scratch_folder(self.folder):
                pass
        except OSError as error:
            raise RequirementError(
                f"Cannot keep videos in {self.retention.folder} ({error.strerror}). Give --video-folder a writable one."
            ) from error
        for folder in self.folder.parent.iterdir():  # No server may ever open those again, as after a change of key.
            if _STORE_NAME.fullmatch(folder.name):
                with suppress(OSError):
                    Store(folder, self.retention).expire()

    def add(self, held: ExitStack, reference: bytes | None, **fields: Any) -> VideoJob:
        """Store a new job with these `fields`. It is locked until `held` is closed."""
        now = time.time_ns()
        job = VideoJob(id=f"video_{now:016x}{secrets.token_hex(16)}", created_at=now // 10**9, **fields)
        folder = held.enter_context(staging.scratch_folder(self.folder))  # Its lock follows the rename.
        if reference is not None:
            (folder / _REFERENCE).write_bytes(reference)
            sync(folder / _REFERENCE)
        _write_record(folder, job)
        folder.rename(self.path(job.id))
        sync(self.folder)
        return job

    def adopt(self, held: ExitStack, job_id: str) -> VideoJob | None:
        """Lock an interrupted job until `held` is closed. None if it is finished, gone, or a live server's."""
        try:
            held.enter_context(staging.locked(self.path(job_id), wait=False))
        except (filelock.Timeout, FileNotFoundError):
            return None
        job = self.read(job_id)
        return None if job is None or job.is_finished else job

    def update(self, job: VideoJob, **changes: Any) -> VideoJob:
        """Store a locked job's changes. Raises FileNotFoundError if it has been deleted."""
        job = job.model_copy(update=changes)
        _write_record(self.path(job.id), job)
        return job

    def finish(self, job: VideoJob, **changes: Any) -> VideoJob:
        """As `update`, for the last change."""
        now = time.time()
        expires_at = math.ceil(now + 3600 * self.retention.hours)
        job = self.update(job, completed_at=int(now), expires_at=expires_at, **changes)
        for name in (_REFERENCE, *(() if job.status == "completed" else (VIDEO, THUMBNAIL))):
            (self.path(job.id) / name).unlink(missing_ok=True)
        return job

    def path(self, job_id: str) -> Path:
        """The job's folder. Raises FileNotFoundError for text that is not an id, which so never becomes a path."""
        if not is_id(job_id):
            raise FileNotFoundError
        return self.folder / job_id

    def reference(self, job_id: str) -> Path | None:
        file = self.path(job_id) / _REFERENCE
        return file if file.exists() else None

    def read(self, job_id: str) -> VideoJob | None:
        """None if there is no such job, or it has expired, or its record is damaged."""
        try:
            job = VideoJob.from_file(self.path(job_id) / _RECORD, "")
        except (FileNotFoundError, InputError):
            return None
        return None if job.expires_at and job.expires_at <= time.time() else job

    def ids(self) -> list[str]:
        """Oldest first."""
        return sorted(filter(is_id, os.listdir(self.folder))) if self.folder.is_dir() else []  # noqa: PTH208

    def jobs(self, after: str | None, newest_first: bool) -> Iterator[VideoJob]:
        """The jobs that follow the id `after` in that order, even if that job has been deleted."""
        ids = self.ids()[:: -1 if newest_first else 1]
        following = (name for name in ids if after is None or (name < after if newest_first else name > after))
        return filter(None, map(self.read, following))

    def delete(self, job_id: str) -> bool:
        """Remove the job at once, whatever its state. Returns whether it was there."""
        try:
            with staging.scratch_folder(self.folder) as trash:
                self.path(job_id).rename(trash / job_id)
        except FileNotFoundError:
            return False
        return True

    def expire(self) -> list[str]:
        """Delete the jobs that are past their age. Returns the ids of the unfinished ones, oldest first."""
        states = {job_id: self._finished.get(job_id) or self._state(job_id) for job_id in self.ids()}
        self._finished = {job_id: state for job_id, state in states.items() if state}
        for job_id, state in list(self._finished.items()):
            if state.expires_at <= time.time():
                self.delete(job_id)
                del self._finished[job_id]
        return [job_id for job_id, state in states.items() if state is None]

    def evict(self) -> None:
        """Delete the earliest finished jobs that `expire` last saw, until the rest fit the size. The last one stays."""
        total = sum(state.size for state in self._finished.values())
        for job_id in sorted(self._finished, key=lambda name: self._finished[name].expires_at)[:-1]:
            if total <= self.retention.most_bytes:
                return
            self.delete(job_id)
            total -= self._finished.pop(job_id).size

    def _state(self, job_id: str) -> _Finished | None:
        folder = self.path(job_id)
        try:
            try:
                expires_at: float | None = VideoJob.from_file(folder / _RECORD, "").expires_at
            except InputError:  # Its message may quote the prompt.
                expires_at = folder.stat().st_mtime + 3600 * self.retention.hours
                log.warning("%s is damaged, so that video is not served.", folder / _RECORD)
            if expires_at is None:
                return None
            return _Finished(expires_at, max(_LEAST_BYTES, sum(file.stat().st_size for file in folder.iterdir())))
        except FileNotFoundError:  # It is being deleted or finished.
            return None


def is_id(text: str) -> bool:
    return bool(_ID.fullmatch(text))


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _write_record(folder: Path, job: VideoJob) -> None:
    """Unlike `staging.whole_file`, this does not make the folder again if the job has been deleted."""
    new = folder / f"{_RECORD}.new"
    new.write_text(job.to_json())
    sync(new)
    new.replace(folder / _RECORD)
