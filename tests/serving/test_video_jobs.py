"""Video jobs on disk and in the queue, and their MP4. A stand-in makes the frames."""

import asyncio
import errno
import shutil
import stat
import time
from contextlib import ExitStack
from fractions import Fraction
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.videos import decoded
from trt_attn import TrtAttnError
from trt_attn.errors import InputError
from trt_attn.families.video import VIDEO_PIPELINES, Clip, Sound
from trt_attn.formats.video_job import VideoRequest
from trt_attn.serving import video_spool
from trt_attn.serving.api.errors import ApiError, unavailable
from trt_attn.serving.api.queue import Queue
from trt_attn.serving.api.videos import jobs, mp4
from trt_attn.serving.api.videos.store import VIDEO, Retention, Store


def fields(seed=0):
    request = VideoRequest(prompt="a secret boat", width=16, height=16, frames=1, fps=16, seed=seed)
    return {"model": "wan", "seconds": "1", "request": request}


def store_in(folder, key=None, hours=1, gib=1):
    store = Store.of_server(folder / "repository", key, Retention(folder / "videos", hours, gib))
    store.create()
    return store


def added(store, finished=False, **changes):
    """A job that no server holds."""
    with ExitStack() as held:
        job = store.update(store.add(held, b"picture", **fields()), **changes)
        return store.finish(job, status="completed") if finished else job


class Server:
    """`Jobs` around a model that paints its seed, once `may_finish` is set."""

    def __init__(self, folder, version=1, most_waiting=2):
        self.version, self.queue, self.store = version, Queue(), store_in(folder)
        self.queue.resize(most_waiting, 1)
        self.jobs = jobs.Jobs(self.store, self.queue, self.make, folder / "spool", lambda *_: None)
        self.may_finish, self.started, self.errors = asyncio.Event(), [], []

    async def make(self, folder):
        request, reference = video_spool.read_request(folder)
        self.started.append((request.seed, reference))
        if self.errors:
            raise self.errors.pop(0)
        video_spool.write_progress(folder, 40)
        await self.may_finish.wait()
        video_spool.write_clip(folder, Clip(np.full((1, 16, 16, 3), request.seed, np.uint8)))
        return self.version

    async def reaches(self, job, **state):
        await until(lambda: state.items() <= dict(self.store.read(job.id)).items())
        return self.store.read(job.id)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.002)


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    for name in ("_SWEEP_SECONDS", "_PROGRESS_SECONDS", "_RETRY_SECONDS"):
        monkeypatch.setattr(jobs, name, 0.005)


def test_an_mp4_has_its_colours_rate_and_sound_in_step(tmp_path):
    colours = np.uint8([[220, 30, 30], [30, 220, 30], [30, 30, 220], [0, 0, 0], [255, 255, 255]] * 6)
    frames = np.ascontiguousarray(np.broadcast_to(colours[:, None, None], (30, 32, 48, 3)))
    seconds = np.arange(24_000) / 24_000
    samples = np.float32([0.5 * np.sin(900 * seconds + 2000 * seconds**2), 2 * (seconds > 0.5) * np.sin(700 * seconds)])
    mp4.write(Clip(frames, Sound(samples, 24_000)), 30000 / 1001, tmp_path / "a.mp4")
    content = (tmp_path / "a.mp4").read_bytes()
    found, fps, (sound, rate) = decoded(content)
    assert abs(found.astype(int) - frames).max() <= 4
    assert (fps, rate) == (Fraction(30000, 1001), 24_000)
    assert np.square(sound[:, :24_000] - samples.clip(-1, 1)).mean() < 1e-3
    assert content.index(b"moov") < content.index(b"mdat")


@given(st.sampled_from(sorted(VIDEO_PIPELINES)), st.floats(0, 340))
def test_the_nearest_frame_count_is_one_that_the_model_makes(name, wanted):
    traits = VIDEO_PIPELINES[name]
    traits.check_frames(count := traits.nearest_frames(wanted))
    assert abs(count - max(wanted, traits.fewest_frames)) <= traits.frame_step / 2
    with pytest.raises(InputError, match=f"Try {count}"):
        traits.check_frames(count + 1)


def test_jobs_fill_the_queue_show_progress_and_leave_when_deleted(tmp_path):
    async def scenario():
        server = Server(tmp_path)
        first, second, third = [await server.jobs.submit(None, **fields(seed)) for seed in (10, 20, 30)]
        with pytest.raises(ApiError, match="queue is full"):
            await server.jobs.submit(None, **fields())
        assert server.store.ids() == [first.id, second.id, third.id]
        await server.reaches(first, status="in_progress", progress=40)
        assert await server.jobs.delete(second.id) and await server.jobs.delete(first.id)
        assert not await server.jobs.delete(first.id)
        await server.reaches(third, progress=40)
        server.may_finish.set()
        await server.reaches(third, status="completed", progress=100, version=1)
        await until(lambda: not server.queue.admitted)
        assert [seed for seed, _ in server.started] == [10, 30]
        assert abs(decoded((server.store.path(third.id) / VIDEO).read_bytes())[0].mean() - 30) < 2
        assert [path.name for path in server.store.folder.iterdir()] == [third.id]
        assert not any((tmp_path / "spool").iterdir())

    asyncio.run(scenario())


def test_a_job_waits_for_a_busy_model_and_reports_any_other_failure(tmp_path, monkeypatch, caplog):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    async def scenario():
        server = Server(tmp_path)
        server.may_finish.set()
        server.errors = [unavailable("Loading."), server.queue.full(), InputError("lora is gone."), KeyError("secret")]
        results = [await server.reaches(await server.jobs.submit(b"a", **fields()), status="failed") for _ in range(2)]
        monkeypatch.setattr(mp4, "write", full_disk)
        results.append(await server.reaches(await server.jobs.submit(None, **fields()), status="failed"))
        await until(lambda: not server.queue.admitted)
        return server.store, results

    store, results = asyncio.run(scenario())
    assert [job.error.code for job in results] == ["invalid_value", "server_error", "storage_failed"]
    assert results[0].error.message == "lora is gone."
    assert {file.name for file in store.folder.glob("*/*")} == {"job.json"}
    assert "KeyError" in caplog.text and "secret" not in caplog.text


def test_a_stopped_servers_jobs_are_made_by_the_next_however_often(tmp_path):
    async def stopped(is_first):
        server = Server(tmp_path)
        server.jobs.start()
        for seed in (1, 2, 3) if is_first else ():
            await server.jobs.submit(bytes([seed]), **fields(seed))
        await until(lambda: server.started and server.queue.admitted == 3)
        server.jobs.stop()
        await until(lambda: server.queue.admitted == 1)

    async def finished():
        server = Server(tmp_path, version=2, most_waiting=1)
        server.jobs.start()
        await until(lambda: server.queue.admitted == 3)  # An accepted job is never refused.
        server.may_finish.set()
        await until(lambda: not server.queue.admitted)
        return server

    for start in range(3):
        asyncio.run(stopped(start == 0))
        assert [(job.status, job.progress) for job in store_in(tmp_path).jobs(None, False)] == [("queued", 0)] * 3
    server = asyncio.run(finished())
    assert server.started == [(seed, bytes([seed])) for seed in (1, 2, 3)]
    assert [(job.status, job.version) for job in server.store.jobs(None, False)] == [("completed", 2)] * 3
    assert not any(server.store.folder.glob("*/reference"))


def test_a_killed_servers_job_runs_again_once(tmp_path):
    once, twice = (added(store_in(tmp_path), status="in_progress", progress=70, starts=count) for count in (1, 2))

    async def scenario():
        server = Server(tmp_path)
        server.jobs.start()
        await server.reaches(once, progress=40)
        server.may_finish.set()
        await server.reaches(once, status="completed")
        assert (await server.reaches(twice, status="failed")).error.code == "interrupted"
        assert len(server.started) == 1

    asyncio.run(scenario())


def test_two_servers_share_jobs_and_run_each_once(tmp_path):
    async def scenario():
        one, other = Server(tmp_path), Server(tmp_path, version=2)
        one.jobs.start()
        running, waiting = [await one.jobs.submit(None, **fields(seed)) for seed in (1, 2)]
        await other.reaches(running, progress=40)
        await other.jobs._sweep()
        assert not other.queue.admitted
        assert await other.jobs.delete(running.id)
        await other.reaches(waiting, progress=40)
        one.may_finish.set()
        await other.reaches(waiting, status="completed", version=1)
        assert not other.started

    asyncio.run(scenario())
    assert not store_in(tmp_path, key="another team's").ids()


def test_finished_jobs_are_kept_within_their_size_and_age(tmp_path, monkeypatch):
    store = store_in(tmp_path, gib=4.5 / 1024)
    waiting, *finished = added(store), *(added(store, finished=True) for _ in range(4))
    (store.path(finished[2].id) / VIDEO).write_bytes(bytes(2**21))
    assert store.expire() == [waiting.id]
    store.evict()
    assert store.ids() == [job.id for job in (waiting, *finished[1:])]
    (store.path(finished[1].id) / "job.json").write_text("{")
    assert [job.id for job in store.jobs(waiting.id, False)] == [job.id for job in finished[2:]]
    later = time.time() + 3602
    monkeypatch.setattr(time, "time", lambda: later)
    assert store.read(finished[3].id) is None
    store_in(tmp_path, key="a new key")  # It also clears what the old key's server left.
    assert store.ids() == [waiting.id]


@settings(max_examples=8)
@given(st.integers(1, 4), st.booleans(), st.sets(st.integers(0, 4)))
def test_paging_meets_every_job_once_while_some_are_deleted(tmp_path, limit, newest_first, deleted):
    shutil.rmtree(tmp_path / "videos", ignore_errors=True)
    store, seen = store_in(tmp_path), []
    ids = [added(store).id for _ in range(5)]
    while page := [job.id for job in islice(store.jobs(seen[-1] if seen else None, newest_first), limit)]:
        seen += page
        for job_id in page:
            assert ids.index(job_id) not in deleted or store.delete(job_id)
    assert seen == (ids[::-1] if newest_first else ids)


def test_the_store_is_private_and_takes_no_path_for_an_id(tmp_path):
    store = store_in(tmp_path)
    job, other = added(store), store_in(tmp_path, key="other")
    assert stat.S_IMODE(store.folder.stat().st_mode) == 0o700
    for name in ("", ".", "..", f"../{store.folder.name}/{job.id}", str(store.path(job.id)), f"{job.id}\n"):
        assert other.read(name) is None and not other.delete(name)
    assert store.read(job.id) == job
    (tmp_path / "file").touch()
    with pytest.raises(TrtAttnError, match="Cannot keep videos in .* Give --video-folder"):
        store_in(tmp_path / "file")
    with pytest.raises(TrtAttnError, match="--video-gib is nan"):
        Retention.of_options(None, 1, float("nan"))
