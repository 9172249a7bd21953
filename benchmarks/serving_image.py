"""An image through `trt-attn serve` and OpenAI's client, beside the same call of `load_pipeline` in this process.

Usage, from the repository's root: python -m benchmarks.serving_image [--bundle DIR] [--size 512] [--steps 28]

By default the model is the demo's. Run it on an idle machine. It exits with status 1 if a target is missed.
"""

import argparse
import base64
import io
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import trt_attn
from benchmarks.serving_api import command_line_server
from tests.serving.client import openai_client
from trt_attn.serving import network
from trt_attn.serving.encoding import encode
from trt_attn.tools.demo import PIPELINE

MOST_RATIO = 1.03
SLOW_FORMAT, FAST_FORMAT = "webp", "jpeg"  # to encode
CLIENTS, BUSY_IMAGES = 8, 60


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    time.sleep(0.1)  # The last call's threads stop spinning.
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def latency(own: Callable[[str], Image.Image], served: Callable[[str, str], Any], rounds: int) -> bool:
    """The ways take turns. Each round has a new prompt, so that only the last way finds its embeddings kept."""
    seconds: dict[str, list[float]] = {"`load_pipeline`, not encoded": [], "Served as PNG": [], "The same again": []}
    are_equal = True
    for number in range(rounds + 1):
        prompt = "a red circle" + " a" * number
        calls = [lambda prompt=prompt: own(prompt), *[lambda prompt=prompt: served(prompt, "png")] * 2]
        times, (expected, *answers) = zip(*map(timed, calls), strict=True)
        for kept, taken in zip(seconds.values(), times, strict=True):
            kept.append(taken)
        files = [io.BytesIO(base64.b64decode(answer.data[0].b64_json)) for answer in answers]
        are_equal &= all(Image.open(file).tobytes() == expected.tobytes() for file in files)
    rows = np.array([*seconds.values()])[:, 1:]
    ratios = rows / rows[0]  # Within a round, so that a drift in the machine's speed cancels.
    print("| One image | Median | Median ratio | Lowest and highest |\n|---|---|---|---|")
    for name, row, ratio in zip(seconds, rows, ratios, strict=True):
        spread = f"{ratio.min():.3f}, {ratio.max():.3f}"
        print(f"| {name} | {np.median(row) * 1000:,.0f} ms | {np.median(ratio):.3f} | {spread} |")
    print(f"\nThe served pixels {'equal' if are_equal else 'DIFFER FROM'} load_pipeline's.")
    return are_equal and bool(np.median(ratios[1]) <= MOST_RATIO)


def idle_time(address: str, image: Image.Image, served: Callable[..., Any], count: int) -> bool:
    """If the worker waited for encodings, a slower format would add as much to its idle time between images.

    Many images of one step each make the first request's way in count little, and show a stall that is rare.
    """

    def busy_seconds() -> float:
        metrics = (network.get(address, "/metrics") or b"").decode()
        return sum(
            map(float, re.findall(r'^trt_attn_model_seconds_sum\{model="text_to_image".* (\S+)$', metrics, re.M))
        )

    def measure(format: str) -> tuple[float, float]:
        encoding = statistics.median(timed(lambda: encode(np.asarray(image), format))[0] for _ in range(5))
        before = busy_seconds()
        with ThreadPoolExecutor(CLIENTS) as pool:
            total, _ = timed(lambda: list(pool.map(lambda _: served("a red circle", format, 1), range(count))))
        busy = busy_seconds() - before
        idle = (total - encoding - busy) / count  # No image follows the last encoding.
        print(
            f"With {CLIENTS} clients the worker takes {busy / count * 1000:,.0f} ms for an image, and idles for "
            f"{idle * 1000:.1f} ms between two. Encoding one as {format} takes {encoding * 1000:.1f} ms."
        )
        return idle, encoding

    more_idle, more_encoding = np.subtract(measure(SLOW_FORMAT), measure(FAST_FORMAT))
    return bool(more_idle < more_encoding / 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bundle", type=Path, help="of a whole pipeline")
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--steps", type=int, default=28)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    side, steps = options.size, options.steps
    with tempfile.TemporaryDirectory() as scratch:
        bundle = options.bundle or trt_attn.export(PIPELINE, Path(scratch, "bundle"))
        pipe = trt_attn.load_pipeline(bundle)
        pipe.set_progress_bar_config(disable=True)

        def own(prompt: str) -> Image.Image:
            generator = torch.Generator().manual_seed(1)
            return pipe(prompt=prompt, width=side, height=side, num_inference_steps=steps, generator=generator)[0][0]

        with command_line_server(trt_attn.deploy(bundle, Path(scratch, "repository"), size=side)) as server:
            client = openai_client(server)

            def served(prompt: str, format: str, steps: int = steps) -> Any:
                return client.images.generate(
                    prompt=prompt, output_format=format, extra_body={"steps": steps, "seed": 1}
                )

            met = [latency(own, served, options.rounds)]
            met.append(idle_time(server.api, own("a red circle"), served, BUSY_IMAGES))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
