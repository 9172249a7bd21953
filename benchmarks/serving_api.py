"""The OpenAI images API under load: mixed traffic across a deploy and a rollback, a burst, and the front's overhead.

Usage, from the repository's root: python -m benchmarks.serving_api [--clients 8] [--requests 1000] [--max-queue 16]

The model is the demo's, as a Kontext pipeline with two LoRAs, under the real `trt-attn serve`.
Run it on an idle machine. It exits with status 1 if a target is missed.
"""

import argparse
import base64
import http.client
import io
import json
import os
import random
import re
import selectors
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import diffusers
import openai
import psutil
import torch
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import save_file

import trt_attn
from tests.exporter.test_lora import linear_layers, lora_for
from tests.serving.client import image, openai_client, with_other_weights
from trt_attn.tools.demo import PIPELINE

REFUSAL_SECONDS, OVERHEAD, MEMORY_GROWTH = 0.1, 0.05, 0.05
TEXT_TOKENS, MAX_STEPS = 16, 1000
KINDS = {"good": 79, "edit": 1, "bad": 12, "disconnect": 8}  # in percent
PROMPTS = [f"a {colour} {shape}" for colour in ("red", "green", "blue") for shape in ("circle", "square", "cross")]
LORAS = [{}, {}, {"ink": 1.0}, {"oil": 0.5}, {"ink": 0.7, "oil": -1.0}]
BAD = [{"size": "72x64"}, {"prompt": "a red circle " * 20}, {"loras": {"chalk": 1}}, {"n": 99}, {"eta": 1}]
SOURCE = Image.radial_gradient("L").convert("RGB")


@dataclass
class Job:
    kind: str
    fields: dict[str, Any]
    answer: Any = None  # OpenAI's response, a status, or an error
    seconds: float = 0


def make_jobs(count: int) -> list[Job]:
    """Each has seeds of its own, so an answer that went to another client cannot match."""
    draw, jobs = random.Random(0), []
    for index, kind in enumerate(draw.choices([*KINDS], [*KINDS.values()], k=count)):
        fields = {"prompt": draw.choice(PROMPTS), "size": draw.choice(["64x64", "96x64", "128x128"]), "seed": 2 * index}
        fields |= {"steps": draw.randint(2, 4), "n": draw.choice([1, 1, 1, 2]), "loras": draw.choice(LORAS)}
        changes = {"bad": draw.choice(BAD), "disconnect": {"steps": MAX_STEPS}, "edit": {"steps": 1, "n": 1}}
        jobs.append(Job(kind, fields | changes.get(kind, {})))
    return jobs


def prepare(scratch: Path, max_queue: int) -> SimpleNamespace:
    index = shutil.copytree(PIPELINE, scratch / "pipeline") / "model_index.json"
    index.write_text(index.read_text().replace("FluxPipeline", "FluxKontextPipeline"))
    layers = linear_layers(
        diffusers.FluxTransformer2DModel.from_pretrained(PIPELINE / "transformer").state_dict(), "attn"
    )
    loras = {name: scratch / f"{name}.safetensors" for name in ("ink", "oil")}
    for seed, file in enumerate(loras.values()):
        save_file(lora_for(layers, "transformer.", seed=seed), file)
    first = trt_attn.export(index.parent, scratch / "bundle", max_lora_rank=8)
    limits = {"size": "64..1088", "text_tokens": f"1..{TEXT_TOKENS}", "max_steps": MAX_STEPS, "max_queue": max_queue}
    limits |= {"max_sequence_length": TEXT_TOKENS}
    repository = trt_attn.deploy(first, scratch / "repository", runtime="ort-cpu", lora=loras, **limits)
    bundles = {1: first, 2: with_other_weights(first, scratch)}
    return SimpleNamespace(pipeline=index.parent, loras=loras, bundles=bundles, repository=repository)


@contextmanager
def command_line_server(repository: Path) -> Iterator[SimpleNamespace]:
    """In a process of its own, so that the clients do not share its interpreter."""
    ports = [word for name in ("http", "grpc", "metrics", "api") for word in (f"--{name}-port", "0")]
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}  # The VAE's bits may depend on it.
    command = [sys.executable, "-m", "trt_attn", "serve", str(repository), *ports]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            line = next(line for line in process.stdout or () if line.startswith("OpenAI API on"))
            api, http, grpc, _ = re.findall(r"127\.0\.0\.1:\d+", line)
            yield SimpleNamespace(api=api, http=http, grpc=grpc, process=process)
        finally:
            process.terminate()


def sent(server: SimpleNamespace, fields: dict[str, Any] | None, route: str = "/v1/images/generations") -> Any:
    """A connection whose answer is not read yet."""
    connection = http.client.HTTPConnection(server.api, timeout=600)
    connection.request("GET" if fields is None else "POST", route, fields and json.dumps(fields))
    return connection


def spread(times: list[float]) -> str:
    return f"median {statistics.median(times) * 1000:.0f} ms, slowest {max(times) * 1000:.0f} ms"


def outcomes(server: SimpleNamespace) -> Counter[str]:
    with closing(sent(server, None, "/metrics")) as connection:
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    counts = Counter[str]()
    for sample in next(each for each in families if each.name == "trt_attn_api_requests").samples:
        counts[sample.labels["outcome"]] += int(sample.value)
    return +counts


def resident_mib(server: SimpleNamespace) -> tuple[float, float, float]:
    """Of `serve` with the API, of Triton, and of its models' processes."""
    (triton,) = (front := psutil.Process(server.process.pid)).children()
    sizes = [
        each.info["memory_info"].rss
        for each in psutil.process_iter(["ppid", "memory_info"])
        if each.info["ppid"] == triton.pid
    ]
    return front.memory_info().rss / 2**20, triton.memory_info().rss / 2**20, sum(sizes) / 2**20


def run_job(server: SimpleNamespace, client: openai.OpenAI, job: Job) -> None:
    start, standard = time.perf_counter(), {name: job.fields[name] for name in ("prompt", "size", "n")}
    extra = {name: value for name, value in job.fields.items() if name not in standard}
    try:
        if job.kind == "good":
            job.answer = client.images.generate(**standard, extra_body=extra)
        elif job.kind == "edit":
            SOURCE.save(file := io.BytesIO(), "PNG")
            job.answer = client.images.edit(image=file.getvalue(), **standard, extra_body=extra)
        else:
            with closing(sent(server, job.fields)) as connection:
                if job.kind == "bad":
                    job.answer = connection.getresponse().status
                else:
                    time.sleep(job.fields["seed"] % 7 / 6 + 0.05)  # Some leave from the queue, and some during steps.
    except (openai.OpenAIError, OSError) as error:
        job.answer = error
    job.seconds = time.perf_counter() - start


def mixed_traffic(server: SimpleNamespace, setup: SimpleNamespace, jobs: list[Job], clients: int) -> bool:
    """The deploy comes after a fifth of the requests, and the rollback once the new version has made a tenth."""
    client, done, memory, not_ready = openai_client(server), threading.Event(), [], Counter[bool]()

    def finished(version: int | None = None) -> int:
        return sum(job.seconds > 0 and version in (None, getattr(job.answer, "version", 0)) for job in jobs)

    def operate() -> None:
        while finished() < len(jobs) / 5:
            time.sleep(0.1)
        trt_attn.deploy(setup.bundles[2], setup.repository, pipeline=setup.pipeline)
        while finished(2) < len(jobs) / 10 and not done.wait(0.1):
            pass
        trt_attn.rollback(setup.repository)

    def watch() -> None:
        while not done.wait(0.5):
            memory.append((10 * finished() // (len(jobs) + 1), resident_mib(server)))
            with closing(sent(server, None, "/health/ready")) as connection:
                not_ready[connection.getresponse().status != http.HTTPStatus.OK] += 1

    start = time.perf_counter()
    with ThreadPoolExecutor(2) as helpers, ThreadPoolExecutor(clients) as pool:
        others = [helpers.submit(operate), helpers.submit(watch)]
        try:
            list(pool.map(lambda job: run_job(server, client, job), jobs))
        finally:
            done.set()
    [each.result() for each in others]
    kinds, counted = Counter(job.kind for job in jobs), outcomes(server)
    print(f"{clients} clients, {len(jobs):,} requests in {time.perf_counter() - start:.0f} s: {dict(kinds)}")
    expected = {"success": kinds["good"] + kinds["edit"], "invalid": kinds["bad"], "cancelled": kinds["disconnect"]}
    print(f"The metrics count {dict(counted)}. {not_ready[True]} of {not_ready.total()} readiness probes failed.")
    bad = [job for job in jobs if job.kind == "bad"]
    refused, times = sum(job.answer == http.HTTPStatus.BAD_REQUEST for job in bad), [job.seconds for job in bad]
    print(f"{refused} bad requests got 400: {spread(times)}.")
    peaks = [[max(sizes[part] for at, sizes in memory if at == tenth) for tenth in range(10)] for part in range(3)]
    for name, row in zip(("serve and the API", "Triton", "the models"), peaks, strict=True):
        print(f"Peak MiB of {name} in each tenth:", *(f"{each:.0f}" for each in row))
    is_flat = sum(max(row[-2:]) for row in peaks) <= (1 + MEMORY_GROWTH) * sum(max(row[:2]) for row in peaks)
    return all([counted == expected, not not_ready[True], refused == len(bad), max(times) < REFUSAL_SECONDS, is_flat])


def answers_are_right(setup: SimpleNamespace, jobs: list[Job]) -> bool:
    """Each image against diffusers' pipeline in this process, with the weights of the version that the answer names."""
    asked = [job for job in jobs if job.kind in ("good", "edit")]
    answered, wrong, images = [job for job in asked if not isinstance(job.answer, Exception)], 0, 0
    for version, bundle in setup.bundles.items():
        model = trt_attn.load(bundle, backend="ort-cpu")
        pipe = diffusers.FluxKontextPipeline.from_pretrained(setup.pipeline, transformer=model, dtype=torch.bfloat16)
        pipe.set_progress_bar_config(disable=True)
        for name, file in setup.loras.items():
            pipe.load_lora_weights(file, adapter_name=name)
        for fields, job in ((job.fields, job) for job in answered if job.answer.version == version):
            model.set_adapters([*fields["loras"]], [*fields["loras"].values()])
            width, height = map(int, fields["size"].split("x"))
            call = {"width": width, "height": height, "max_area": width * height, "max_sequence_length": TEXT_TOKENS}
            call |= {"image": SOURCE if job.kind == "edit" else None, "num_inference_steps": fields["steps"]}
            for seed, item in zip(range(fields["seed"], fields["seed"] + fields["n"]), job.answer.data, strict=True):
                (expected,) = pipe(prompt=fields["prompt"], generator=torch.Generator().manual_seed(seed), **call)[0]
                found = Image.open(io.BytesIO(base64.b64decode(item.b64_json)))
                wrong, images = wrong + (item.seed != seed or found.tobytes() != expected.tobytes()), images + 1
    versions = Counter(job.answer.version for job in answered)
    print(
        f"{len(asked) - len(answered)} answers were lost, and {wrong} of {images} images differ from diffusers' bits."
    )
    print(f"Answers by version: {dict(versions)}; the last is from version {answered[-1].answer.version}.")
    return len(asked) == len(answered) and not wrong and set(versions) == {1, 2} and answered[-1].answer.version == 1


def one_second(server: SimpleNamespace) -> dict[str, Any]:
    """A request that takes about that long."""
    for _ in range(3):
        start = time.perf_counter()
        image(server, prompt=PROMPTS[0], width=256, height=256, steps=(steps := 20))
    return {"prompt": PROMPTS[0], "size": "256x256", "seed": 5, "steps": round(steps / (time.perf_counter() - start))}


def burst(server: SimpleNamespace, fields: dict[str, Any], max_queue: int) -> bool:
    """Each is timed from when it was sent until its answer arrives."""
    times: dict[int, list[float]] = {200: [], 429: []}
    with selectors.DefaultSelector() as waiting:

        def collect(timeout: float | None) -> None:
            for key, _ in waiting.select(timeout):
                connection, start = waiting.unregister(key.fileobj).data
                with closing(connection):
                    response = connection.getresponse()
                    assert response.status == http.HTTPStatus.OK or response.headers["Retry-After"], response.read()
                    times[response.status].append(time.perf_counter() - start)

        for _ in range(10 * max_queue):
            start, connection = time.perf_counter(), sent(server, fields)
            waiting.register(connection.sock, selectors.EVENT_READ, (connection, start))
            collect(0)
        while waiting.get_map():
            collect(None)
    print(f"{10 * max_queue} at once: {len(times[200])} succeeded, {len(times[429])} got 429: {spread(times[429])}.")
    return len(times[200]) == max_queue + 1 and max(times[429]) < REFUSAL_SECONDS


def overhead(server: SimpleNamespace, fields: dict[str, Any], rounds: int = 20) -> bool:
    """OpenAI's client and Triton's take turns, with a pause in which the last one's threads stop spinning."""
    client, extra = openai_client(server), {"steps": fields["steps"], "seed": fields["seed"]}
    ways = {
        "api": lambda: client.images.generate(prompt=fields["prompt"], size=fields["size"], extra_body=extra),
        "grpc": lambda: image(server, prompt=fields["prompt"], width=256, height=256, **extra),
    }
    times = {name: list[float]() for name in ways}
    for _ in range(rounds + 1):
        for name, way in ways.items():
            time.sleep(0.1)
            start = time.perf_counter()
            way()
            times[name].append(time.perf_counter() - start)
    api, grpc = (statistics.median(each[1:]) for each in times.values())
    print(
        f"{extra['steps']} steps: {api * 1000:.0f} ms by the API, {grpc * 1000:.0f} ms by gRPC ({api / grpc - 1:+.1%})."
    )
    return api <= grpc * (1 + OVERHEAD)


def sigterm(server: SimpleNamespace, fields: dict[str, Any]) -> bool:
    with closing(sent(server, fields)) as connection:
        time.sleep(0.3)
        start = time.perf_counter()
        server.process.terminate()
        status, code = connection.getresponse().status, server.process.wait()
    print(f"SIGTERM in an image: it got {status}; serve exited with {code} after {time.perf_counter() - start:.1f} s.")
    return (status, code) == (200, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--max-queue", type=int, default=16)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        setup, jobs = prepare(Path(scratch), options.max_queue), make_jobs(options.requests)
        with command_line_server(setup.repository) as server:
            met = [mixed_traffic(server, setup, jobs, options.clients)]
            fields = one_second(server)
            met += [burst(server, fields, options.max_queue), overhead(server, fields), sigterm(server, fields)]
        met.append(answers_are_right(setup, jobs))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
