"""Triton's Python backend beside the same bundle in this process: errors, crossed answers, memory and overhead.

Usage, from the repository's root: python -m benchmarks.serving [--clients 8] [--requests 1000] [--bundle DIR]

By default the model is the demo's. Run it on an idle machine. It exits with status 1 if a target is missed.
"""

import argparse
import hashlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import trt_attn
from tests.runtime.pipelines import feed_for
from tests.seeded_models import seeded_flux
from tests.serving.client import to_numpy
from trt_attn.backends.choice import open_step
from trt_attn.backends.step import Step
from trt_attn.formats.bundle import Bundle
from trt_attn.serving.server import Server

OVERHEAD, SLOW_SECONDS, MEMORY_GROWTH = 0.10, 0.1, 0.05
PROTOCOLS = ("grpc", "http")
# Batch, image tokens and text tokens.
MIXED = ((1, 64, 16), (1, 256, 77), (2, 144, 33), (1, 576, 128), (1, 1024, 512))
TIMED = ((1, 256, 77), (1, 1024, 512), (1, 2304, 512), (1, 4096, 512))


def request(runner: Step, shape: tuple[int, ...], seed: int) -> Any:
    dimensions = dict(zip(("batch", "image_tokens", "text_tokens"), shape, strict=True))
    return feed_for(runner.signature.inputs, seed, **dimensions)


def connect(server: Server, protocol: str) -> Callable[[Any], Any]:
    """A client that keeps its connection. It belongs to the thread that made it."""
    triton = import_module(f"tritonclient.{protocol}")
    client = triton.InferenceServerClient(getattr(server, protocol))

    def ask(feed: Any) -> Any:
        arrays = {name: to_numpy(x) for name, x in feed.items()}
        inputs = [
            triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
            for name, x in arrays.items()
        ]
        return client.infer("transformer", inputs).as_numpy("sample")

    return ask


def digest(array: Any) -> bytes:
    return hashlib.sha256(array.tobytes()).digest()


def resident_mib(server: Server) -> float:
    process = psutil.Process(server.pid)
    return sum(each.memory_info().rss for each in (process, *process.children(recursive=True))) / 2**20


def under_load(server: Server, runner: Step, clients: int, count: int) -> bool:
    """Every request has inputs of its own, so an answer that went to another client cannot match."""
    feeds = [request(runner, MIXED[seed % len(MIXED)], seed) for seed in range(count)]
    start = time.perf_counter()
    expected = [digest(to_numpy(runner(feed).cpu())) for feed in feeds]
    alone = time.perf_counter() - start
    answers: dict[int, bytes] = {}
    memory: list[float] = []

    def client(number: int) -> None:
        ask = connect(server, PROTOCOLS[number % len(PROTOCOLS)])
        for index in range(number, count, clients):
            try:
                answers[index] = digest(ask(feeds[index]))
            except InferenceServerException as error:
                print(f"Request {index} failed: {error}")
            if number == 0:
                memory.append(resident_mib(server))

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(client, range(clients)))
    served = time.perf_counter() - start
    errors, wrong = count - len(answers), sum(answer != expected[index] for index, answer in answers.items())
    fifths = [max(memory[len(memory) * part // 5 : len(memory) * (part + 1) // 5]) for part in range(5)]
    print(f"{clients} clients, {count:,} requests: {errors} errors, {wrong} answers differ from the in-process bits.")
    print(f"They took {served:.1f} s, and {alone:.1f} s one after another in this process.")
    print("The server's peak MiB in each fifth of them:", *(f"{each:.0f}" for each in fifths), end="\n\n")
    return not errors and not wrong and fifths[-1] <= fifths[0] * (1 + MEMORY_GROWTH)


def overhead(server: Server, runner: Step, rounds: int = 25) -> bool:
    """The ways take turns, with a pause in which the last one's threads stop spinning."""
    ways = {"in process": lambda feed: runner(feed).cpu()} | {name: connect(server, name) for name in PROTOCOLS}
    print("| Image + text tokens | In process | gRPC | HTTP |\n|---|---|---|---|")
    met = True
    for shape in TIMED:
        feed, times = request(runner, shape, 0), {name: list[float]() for name in ways}
        for _ in range(rounds + 1):
            for name, way in ways.items():
                time.sleep(0.1)
                start = time.perf_counter()
                way(feed)
                times[name].append(time.perf_counter() - start)
        own, *served = (statistics.median(each[1:]) for each in times.values())
        cells = (f"{each * 1000:.0f} ms ({each / own - 1:+.1%})" for each in served)
        print(f"| {shape[1]:,} + {shape[2]} | {own * 1000:.0f} ms |", " | ".join(cells), "|", flush=True)
        met &= own < SLOW_SECONDS or max(served) <= own * (1 + OVERHEAD)
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--bundle", type=Path, help="of FLUX.1 or FLUX.2")
    options = parser.parse_args()
    if options.requests < 5 * options.clients:
        parser.error("--requests must be at least 5 for each client")
    with tempfile.TemporaryDirectory() as scratch:
        if (bundle := options.bundle) is None:
            seeded_flux().save_pretrained(source := Path(scratch, "checkpoint"))
            bundle = trt_attn.export(source, Path(scratch, "bundle"))
        runner = open_step(Bundle.open(bundle))
        repository = trt_attn.deploy(bundle, Path(scratch, "repository"), runtime=runner.backend, transformer_only=True)
        with trt_attn.serve(repository, http_port=0, grpc_port=0, metrics_port=0) as server:
            met = [under_load(server, runner, options.clients, options.requests), overhead(server, runner)]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
