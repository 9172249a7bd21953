"""What forecasting costs and saves on the demo model, beside the first-block cache and as many plain steps.

    python -m benchmarks.forecast [--dtype bf16] [--speed-size 128] [--rounds 5]

Quality is of 16 prompts, each with its own seed, against the bundle's own 28 steps. Speed is of a whole image, with the
text encoders and the VAE, at 512 text tokens, where the transformer dominates. `--rounds 0` leaves speed out.
"""

import argparse
import tempfile
from functools import partial
from statistics import mean
from typing import Any

import torch

import trt_attn
from trt_attn import ForecastConfig
from trt_attn.backends.timing import describe_cpu, median_seconds, wall_clock
from trt_attn.comparison.similarity import psnr
from trt_attn.formats.tuning import Skipping
from trt_attn.tools.demo import PIPELINE
from trt_attn.tools.demo.shapes import SIZE, SUBJECTS

STEPS, TARGET_PSNR, TARGET_SPEEDUP = 28, 48, 2.8
PROMPTS = [f"a {colour} {shape}" for index, (colour, shape) in enumerate(SUBJECTS) if index % 3]
FORECAST = Skipping(forecast=ForecastConfig(3.5))
WAYS = [
    (FORECAST, STEPS),
    (Skipping(forecast=ForecastConfig(4, order=2, warmup=2)), STEPS),
    (Skipping(forecast=ForecastConfig(4.5, warmup=3)), STEPS),
    (Skipping(cache_threshold=0.2), STEPS),
    (Skipping(), 8),
]


def draw(pipe: Any, skipping: Skipping, steps: int, seed: int, size: int = SIZE, text_tokens: int = 16) -> torch.Tensor:
    skipping.apply(pipe.transformer)
    options = {"height": size, "width": size, "num_inference_steps": steps, "max_sequence_length": text_tokens}
    images = pipe(PROMPTS[seed], generator=torch.Generator().manual_seed(seed), output_type="pt", **options).images
    return (255 * images.float()).round()


def print_quality(pipe: Any) -> None:
    references = [draw(pipe, Skipping(), STEPS, seed) for seed in range(len(PROMPTS))]
    print("| Way | Steps computed | Mean PSNR, dB | Lowest PSNR, dB |\n|---|---|---|---|")
    for skipping, steps in WAYS:
        scores, computed = [], []
        for seed, reference in enumerate(references):
            scores.append(psnr(draw(pipe, skipping, steps, seed), reference))
            computed.append(steps - (pipe.transformer.step_cache.skipped if skipping.skips else 0))
        name = skipping if skipping.skips else f"{steps} plain steps"
        target = f" (target {TARGET_PSNR}: {verdict(min(scores), TARGET_PSNR)})" if skipping.forecast else ""
        print(f"| {name} | {mean(computed):.1f} | {mean(scores):.1f} | {min(scores):.1f}{target} |", flush=True)


def print_speed(pipe: Any, size: int, rounds: int) -> None:
    ways = {"all steps": (Skipping(), STEPS), "8 plain steps": (Skipping(), 8), str(FORECAST): (FORECAST, STEPS)}
    runs = {name: partial(draw, pipe, *way, 0, size, 512) for name, way in ways.items()}
    seconds = median_seconds(runs, wall_clock, rounds)
    print(f"\nA whole image at {size}x{size} on {describe_cpu()}, median of {rounds}")
    for name, time in seconds.items():
        speedup = seconds["all steps"] / time
        target = f"  target {TARGET_SPEEDUP}x: {verdict(speedup, TARGET_SPEEDUP)}" if name == str(FORECAST) else ""
        print(f"{name:16}{time:7.2f} s {speedup:6.2f}x{target}")


def verdict(value: float, target: float) -> str:
    return "met" if value >= target else "missed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dtype", default="bf16")
    parser.add_argument("--speed-size", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        pipe = trt_attn.load_pipeline(trt_attn.export(PIPELINE, scratch, dtype=options.dtype), backend="ort-cpu")
        pipe.set_progress_bar_config(disable=True)
        if options.rounds:  # First, since the first-block cache leaves the graph in three parts.
            print_speed(pipe, options.speed_size, options.rounds)
        print_quality(pipe)


if __name__ == "__main__":
    main()
