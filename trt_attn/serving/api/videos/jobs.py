"""A video job's way from the queue to its MP4, and its return after an interruption."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import anyio
from anyio import to_thread
from PIL import Image

from trt_attn.formats.video_job import JobError, VideoJob
from trt_attn.serving import failures, spool, video_spool
from trt_attn.serving.api.errors import INTERRUPTED, ApiError
from trt_attn.serving.api.queue import Queue
from trt_attn.serving.api.videos import mp4
from trt_attn.serving.api.videos.store import THUMBNAIL, VIDEO, Store, sync

log = logging.getLogger(__name__)

_MOST_STARTS = 2  # A job that was running each time a server died may be the cause.
_SWEEP_SECONDS, _PROGRESS_SECONDS, _RETRY_SECONDS = 2, 0.2, 0.2
_BUSY = (429, 503)
_DYING_SECONDS = 60  # in which `serve` notices that a model's process has died, and stops

# Has the model make the video whose request is in that folder of the spool. Returns the version that did.
Make = Callable[[Path], Awaitable[int]]
OnEnd = Callable[[str, float], None]  # takes a job's outcome and its seconds, for the metrics


@dataclass
class _Run:
    job: VideoJob
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    has_started: bool = False


class Jobs:
    """The jobs that this server has locked. Use it only on the event loop."""

    def __init__(self, store: Store, queue: Queue, make: Make, spool_folder: Path, on_end: OnEnd) -> None:
        self.store, self._queue, self._make, self._spool = store, queue, make, spool_folder
        self._on_end = on_end
        self._runs: dict[str, _Run] = {}
        self._tasks: set[asyncio.Task[None]] = set()  # The event loop holds only weak references.
        self._is_watching = self._is_stopping = self._has_crashed = False

    def start(self) -> None:
        """From now on, take over interrupted jobs, and keep the store within its limits."""
        if not self._is_watching:
            self._is_watching = True
            self._spawn(self._watch())

    def stop(self, has_crashed: bool = False) -> None:
        """Leave the waiting jobs to the next server. Those that are running go on until the event loop ends."""
        self._is_stopping = True
        self._has_crashed |= has_crashed
        for run in self._runs.values():
            if not run.has_started:
                run.scope.cancel()

    async def submit(self, reference: bytes | None, **fields: Any) -> VideoJob:
        """Store and queue a job with these `fields`. Raises ApiError if the queue or the disk is full."""
        with ExitStack() as held:
            held.enter_context(self._queue.place(len(reference or b"")))
            try:
                job = await to_thread.run_sync(partial(self.store.add, held, reference, **fields))
            except OSError as error:
                raise _storage_error(error) from error
            self._begin(job, held.pop_all())
        return job

    async def delete(self, job_id: str) -> bool:
        """Delete a job, and cancel it if it is unfinished. Returns whether there was one."""
        was_there = await to_thread.run_sync(self.store.delete, job_id)
        if run := self._runs.get(job_id):
            run.scope.cancel()
        return was_there

    def _spawn(self, work: Any) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def _begin(self, job: VideoJob, held: ExitStack) -> None:
        """`held` has the job's lock and its place in the queue."""
        self._runs[job.id] = run = _Run(job)
        held.callback(self._runs.pop, job.id)
        if self._is_stopping:
            run.scope.cancel()
        self._spawn(self._run(run, held))

    async def _watch(self) -> None:
        reported = None
        while not self._is_stopping:
            try:
                await self._sweep()
            except Exception as error:  # The disk may recover, and the next sweep is then needed.
                if reported != (reported := type(error)):
                    log.error("Cannot look after the videos: %s", failures.without_message(error))
            await asyncio.sleep(_SWEEP_SECONDS)

    async def _sweep(self) -> None:
        ours = dict(self._runs)
        unfinished = await to_thread.run_sync(self.store.expire)
        await to_thread.run_sync(self.store.evict)
        for job_id in ours.keys() - {*unfinished}:
            if not self.store.path(job_id).exists():  # It was deleted through another server.
                ours[job_id].scope.cancel()
        for job_id in unfinished:
            if job_id not in self._runs and not self._is_stopping:
                await self._adopt(job_id)

    async def _adopt(self, job_id: str) -> None:
        with ExitStack() as held:
            if (job := await to_thread.run_sync(self.store.adopt, held, job_id)) is None:
                return
            if job.starts >= _MOST_STARTS:
                message = f"The server died {job.starts} times while it made this video. Try a smaller one."
                await self._fail(job, ApiError(500, INTERRUPTED, message))
                return
            log.info("Taking up %s, which was interrupted.", job_id)
            job = await to_thread.run_sync(partial(self.store.update, job, status="queued", progress=0))
            held.enter_context(self._queue.accepted_place())
            self._begin(job, held.pop_all())

    async def _run(self, run: _Run, held: ExitStack) -> None:
        start, outcome = time.monotonic(), "cancelled"
        with held:
            try:
                with run.scope:
                    await self._make_and_encode(run)
                    outcome = "success"
            except Exception as error:
                if self.store.path(run.job.id).exists() and not self._is_stopping:
                    failure = _storage_error(error) if isinstance(error, OSError) else ApiError.of(error)
                    outcome = failure.outcome
                    await self._fail(run.job, failure)
            finally:
                if self._is_stopping and run.has_started and outcome == "cancelled" and not self._has_crashed:
                    self._put_back(run.job)
        self._on_end(outcome, time.monotonic() - start)

    async def _make_and_encode(self, run: _Run) -> None:
        """The job keeps its place while it is encoded, which bounds the raw frames on disk, but frees the model."""
        with spool.subfolder(self._spool) as folder:
            async with self._queue.turn():
                run.has_started = True
                await self._update(run, status="in_progress", starts=run.job.starts + 1)
                video_spool.write_request(folder, run.job.request, self.store.reference(run.job.id))
                version = await self._make_with_progress(run, folder)
            await to_thread.run_sync(self._encode, run.job, folder)
        await to_thread.run_sync(partial(self.store.finish, run.job, status="completed", progress=100, version=version))

    async def _make_with_progress(self, run: _Run, folder: Path) -> int:
        making = asyncio.create_task(self._make_when_free(folder))
        try:
            while not (await asyncio.wait([making], timeout=_PROGRESS_SECONDS))[0]:
                if (percent := video_spool.read_progress(folder)) > run.job.progress:
                    await self._update(run, progress=percent)
            return making.result()
        finally:
            making.cancel()

    async def _make_when_free(self, folder: Path) -> int:
        """An accepted job waits out a full queue in Triton, or a version that is loading."""
        while True:
            try:
                return await self._make(folder)
            except ApiError as error:
                if error.code == INTERRUPTED:  # Keep the turn, or each waiting job would fail on the dead model too.
                    await asyncio.sleep(_DYING_SECONDS)
                if error.status not in _BUSY:
                    raise
            await asyncio.sleep(_RETRY_SECONDS)

    def _encode(self, job: VideoJob, spooled: Path) -> None:
        clip, folder = video_spool.read_clip(spooled), self.store.path(job.id)
        Image.fromarray(clip.frames[0]).save(folder / THUMBNAIL)
        mp4.write(clip, job.request.fps, folder / VIDEO)
        if (size := (folder / VIDEO).stat().st_size) > (most := self.store.retention.most_bytes):
            message = (
                f"The video has {size:,} bytes, but the server keeps {most:,}. Start it with a higher --video-gib."
            )
            raise ApiError(500, "video_too_large", message)
        for name in (THUMBNAIL, VIDEO):
            sync(folder / name)

    async def _update(self, run: _Run, **changes: Any) -> None:
        run.job = await to_thread.run_sync(partial(self.store.update, run.job, **changes))

    async def _fail(self, job: VideoJob, failure: ApiError) -> None:
        error = JobError(code=failure.code or "server_error", message=str(failure).encode(errors="replace").decode())
        try:
            await to_thread.run_sync(partial(self.store.finish, job, status="failed", error=error))
        except OSError as cause:  # Unless it was deleted, a later sweep takes the job up again.
            log.warning("Cannot record that %s failed: %s.", job.id, cause.strerror)

    def _put_back(self, job: VideoJob) -> None:
        """Record that a clean stop interrupted the job. This blocks, since the event loop may be ending."""
        if (stored := self.store.read(job.id)) and stored.status == "in_progress":
            self.store.update(stored, status="queued", progress=0, starts=stored.starts - 1)


def _storage_error(error: OSError) -> ApiError:
    log.error("Cannot store a video: %s", error)
    return ApiError(500, "storage_failed", f"The server cannot store the video: {error.strerror}.")
