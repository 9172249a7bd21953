"""Images and videos together on one server at ten times its capacity, through a deploy, a rollback, a prune and a kill.

Usage, from the repository's root: python -m benchmarks.serving_videos [--requests 300] [--max-queue 4]

The model is a tiny Wan 2.2 with two transformers and a LoRA for each, under the real `trt-attn serve`. It draws an
image as one frame. Each result is judged by diffusers' own pipeline, with the weights of the version that it names.
It exits with status 1 if anything is lost or mislabelled.
"""

import argparse
import base64
import io
import os
import random
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import diffusers
import numpy as np
import openai
import torch
from PIL import Image
from safetensors.torch import save_file

import trt_attn
from benchmarks.serving_api import command_line_server, outcomes
from tests.exporter.test_lora import linear_layers, lora_for
from tests.serving.client import openai_client
from tests.tiny_pipelines import picture
from tests.videos import decoded, luma_psnr, wan22

OVERLOAD, TEXT_TOKENS, LONG = 10, 24, 1000
KINDS = {"image": 45, "video": 35, "video from an image": 12, "deleted video": 8}  # in percent
LORAS = [{}, {}, {"high": 1.0}, {"low": 0.5}, {"high": 0.7, "low": -1.0}]
CLOSE = {"image": 55, "video": 30}  # dB of luma. H.264 leaves about 35 of these noisy frames.
REFERENCE = picture(64, 32)


@dataclass
class Job:
    kind: str
    fields: dict[str, Any]
    refusals: int = 0
    id: str | None = None
    version: int | None = None
    frames: np.ndarray | None = None
    error: Exception | None = None


def jobs_without_end() -> Iterator[Job]:
    """Each has a seed of its own, so a result that went to another client cannot match."""
    draw = random.Random(0)
    for seed in count():
        (kind,) = draw.choices([*KINDS], [*KINDS.values()])
        fields = {"seed": seed, "steps": LONG if kind == "deleted video" else draw.randint(2, 4)}
        fields |= {"loras": draw.choice(LORAS)} | ({} if kind == "image" else {"num_frames": draw.choice([5, 9])})
        yield Job(kind, fields)


def prepare(scratch: Path, max_queue: int) -> SimpleNamespace:
    pipes, bundles = {1: wan22(), 2: wan22()}, {}
    pipes[2].transformer, pipes[2].transformer_2 = pipes[2].transformer_2, pipes[2].transformer
    layers = linear_layers(pipes[1].transformer.state_dict(), "attn", "ffn")
    for seed, name in enumerate(("high", "low")):
        tensors = {key: 3 * x for key, x in lora_for(layers, "transformer.", seed=seed).items()}
        save_file(tensors, scratch / f"{name}.safetensors")
    for version, pipe in pipes.items():
        pipe.save_pretrained(source := scratch / f"source {version}")
        bundles[version] = trt_attn.export(source, scratch / str(version), components="transformer_2", max_lora_rank=8)
        for name in ("high", "low"):
            pipe.load_lora_weights(scratch / f"{name}.safetensors", name, load_into_transformer_2=name == "low")
    loras = [f"high={scratch}/high.safetensors", f"low=transformer_2={scratch}/low.safetensors"]
    limits = {"size": "32..64", "frames": "1..9", "max_steps": LONG, "max_sequence_length": TEXT_TOKENS}
    folder = trt_attn.deploy(bundles[1], scratch / "wan", runtime="ort-cpu", lora=loras, max_queue=max_queue, **limits)
    return SimpleNamespace(pipes=pipes, bundles=bundles, repository=folder)


def accepted(job: Job, send: Callable[..., Any], **more: Any) -> Any:
    """Send the job until the queue has room, and wait in between as long as the server says."""
    while True:
        try:
            return send(prompt="a boat", size="64x32", extra_body=job.fields, **more)
        except openai.RateLimitError as refusal:
            job.refusals += 1
            time.sleep(int(refusal.response.headers["Retry-After"]) * random.uniform(1, 2))


def collect(client: openai.OpenAI, job: Job) -> None:
    while (video := client.videos.retrieve(str(job.id))).status in ("queued", "in_progress"):
        time.sleep(0.5)
    job.frames, job.version = decoded(client.videos.download_content(video.id).read())[0], video.to_dict()["version"]


def run_job(client: openai.OpenAI, job: Job) -> None:
    try:
        if job.kind == "image":
            answer = accepted(job, client.images.generate)
            image = Image.open(io.BytesIO(base64.b64decode(answer.data[0].b64_json)))
            job.frames, job.version = np.asarray(image)[None], answer.version
            return
        REFERENCE.save(file := io.BytesIO(), "PNG")
        reference = {"input_reference": file.getvalue()} if job.kind == "video from an image" else {}
        job.id = accepted(job, client.videos.create, **reference).id
        if job.kind == "deleted video":
            time.sleep(job.fields["seed"] % 7 / 3)  # Some leave from the queue, and some during steps.
            client.videos.delete(job.id)
        else:
            collect(client, job)
    except (openai.OpenAIError, OSError) as error:
        job.error = error


def overload(server: SimpleNamespace, setup: SimpleNamespace, requests: int, clients: int) -> tuple[list[Job], bool]:
    """Each of the three versions in turn, 1, 2 and 1 again, serves at least a third of the requests."""
    client, source, sent, lock, done = (
        openai_client(server),
        jobs_without_end(),
        list[Job](),
        threading.Lock(),
        threading.Event(),
    )
    finished = list[Job]()

    def keep_sending(_: int) -> None:
        while not done.is_set():
            with lock:
                sent.append(job := next(source))
            run_job(client, job)
            finished.append(job)

    def wait_for(version: int) -> None:
        start = len(finished)
        while sum(job.version == version or job.error is not None for job in finished[start:]) < requests / 3:
            time.sleep(0.2)

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        senders = pool.map(keep_sending, range(clients))
        try:
            wait_for(1)
            trt_attn.deploy(setup.bundles[2], setup.repository)
            wait_for(2)
            trt_attn.rollback(setup.repository)
            trt_attn.prune(setup.repository, keep=1)
            wait_for(1)
        finally:
            done.set()
        list(senders)
    kinds, refusals = Counter(job.kind for job in sent), sum(job.refusals for job in sent)
    print(f"{clients} clients, {len(sent):,} requests in {time.perf_counter() - start:.0f} s: {dict(kinds)}.")
    print(f"They got 429 {refusals:,} times, and tried again. The metrics count {dict(counted := outcomes(server))}.")
    listed = {video.id for video in client.videos.list(limit=100)}
    kept = {job.id for job in sent if job.id and job.kind != "deleted video"}
    print(f"{len(listed)} videos are listed; {len(kept - listed)} are missing and {len(listed - kept)} should be gone.")
    return sent, listed == kept and counted["overloaded"] == refusals and finished[-1].version in (1, None)


def killed(server: SimpleNamespace, jobs: list[Job]) -> None:
    """Fill the queue with videos, and kill the server in the middle of the first."""
    client = openai_client(server)
    for job in jobs:
        job.id = accepted(job, client.videos.create).id
    while not client.videos.retrieve(str(jobs[0].id)).progress:
        time.sleep(0.01)
    states = Counter(client.videos.retrieve(str(job.id)).status for job in jobs)
    server.process.kill()
    print(f"SIGKILL with {dict(states)}.")


def are_right(setup: SimpleNamespace, jobs: list[Job]) -> bool:
    """Whether each result is that of the version that it names, and far from the other's."""
    asked = [job for job in jobs if job.kind != "deleted video"]
    lost = [job for job in jobs if job.error or (job.kind != "deleted video" and job.frames is None)]
    scores: dict[str, list[tuple[float, float]]] = {"image": [], "video": []}
    for job in (job for job in asked if job.frames is not None):
        psnrs = {version: luma_psnr(job.frames, by_diffusers(pipe, job)) for version, pipe in setup.pipes.items()}
        scores[job.kind.split()[0]].append((psnrs.pop(job.version), *psnrs.values()))
    wrong = sum(not own > CLOSE[kind] > other for kind, pairs in scores.items() for own, other in pairs)
    print(f"{len(lost)} of {len(jobs):,} were lost, and {wrong} mislabelled.", *{repr(job.error) for job in lost})
    for kind, pairs in scores.items():
        own, other = zip(*pairs, strict=True)
        versions = dict(Counter(job.version for job in asked if job.kind.startswith(kind)))
        print(f"{kind}s by version {versions}: at least {min(own):.1f} dB, and {max(other):.1f} against the other.")
    return not (lost or wrong)


def by_diffusers(pipe: Any, job: Job) -> np.ndarray:
    fields = job.fields
    for name, model in {"high": pipe.transformer, "low": pipe.transformer_2}.items():
        model.set_adapters(name, fields["loras"].get(name, 0))
    call = {"width": 64, "height": 32, "num_frames": fields.get("num_frames", 1), "max_sequence_length": TEXT_TOKENS}
    if job.kind == "video from an image":
        pipe = diffusers.WanImageToVideoPipeline(
            **pipe.components, boundary_ratio=pipe.config.boundary_ratio, expand_timesteps=True
        )
        pipe.set_progress_bar_config(disable=True)
        call["image"] = REFERENCE
    generator = torch.Generator().manual_seed(fields["seed"])
    return (
        255 * pipe(prompt="a boat", num_inference_steps=fields["steps"], generator=generator, **call).frames[0]
    ).round()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=300)
    parser.add_argument("--max-queue", type=int, default=4)
    options = parser.parse_args()
    torch.set_num_threads(1)
    diffusers.utils.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", "The Sora API|divide by zero")
    capacity = options.max_queue + 1
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_STATE_HOME"] = scratch
        setup = prepare(Path(scratch), options.max_queue)
        fields = {"loras": {}, "num_frames": 9}
        interrupted = [Job("video", fields | {"seed": 10**6 + n, "steps": 3 if n else 200}) for n in range(capacity)]
        with command_line_server(setup.repository) as server:
            jobs, adds_up = overload(server, setup, options.requests, OVERLOAD * capacity)
            killed(server, interrupted)
        with command_line_server(setup.repository) as server:
            client = openai_client(server)
            for job in (*interrupted, *(job for job in jobs if job.kind.startswith("video") and not job.error)):
                collect(client, job)  # Also those that were finished before the kill.
        sys.exit(not (are_right(setup, jobs + interrupted) and adds_up))


if __name__ == "__main__":
    main()
