"""What each format costs in the demo model's images: PSNR against unquantised PyTorch in fp32, on ort-cpu.

Usage, from the repository's root: python -m benchmarks.quantized_quality [--steps 8] [--ablate]

One step's error is that of the transformer's output on the reference run's own calls, so no image can veer off in it.
The calibration has other prompts and other noise than the images. --ablate adds rows without the low-rank branch or
the smoothing.
"""

import argparse
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import mean, median
from typing import Any
from unittest import mock

import torch
from diffusers import FluxPipeline

import trt_attn
from trt_attn.comparison import similarity
from trt_attn.exporter.passes import quantize_weight
from trt_attn.exporter.pytorch_model import cast_floats
from trt_attn.families.pipelines import run_seeded
from trt_attn.ops.accuracy import relative_error
from trt_attn.tools.demo import PIPELINE
from trt_attn.tools.demo.shapes import SIZE, SUBJECTS

_ALL = [f"a {colour} {shape}" for colour, shape in SUBJECTS]
_CALIBRATION = _ALL[::5]  # They go round the colours and the shapes.
_PROMPTS = [each for each in _ALL if each not in _CALIBRATION]
_TEXT_TOKENS = 16
_NO_BRANCH, _NO_SMOOTHING = {"RANK": 0}, {"SMOOTHED": ()}
# The label, the format, whether it is calibrated, and what is turned off.
_ROWS: list[tuple[str, str, bool, dict[str, Any]]] = [
    ("bf16", "none", False, {}),
    ("fp8", "fp8", False, {}),
    ("fp8, calibrated", "fp8", True, {}),
    ("int8", "int8", False, {}),
    ("int8, calibrated", "int8", True, {}),
    ("int8, calibrated, no smoothing", "int8", True, _NO_SMOOTHING),
    ("nvfp4", "nvfp4", False, {}),
    ("nvfp4, no branch", "nvfp4", False, _NO_BRANCH),
    ("nvfp4, calibrated", "nvfp4", True, {}),
    ("nvfp4, calibrated, no branch", "nvfp4", True, _NO_BRANCH),
]


def generate(pipe: Any, prompts: Sequence[str], steps: int, first_seed: int = 0) -> list[torch.Tensor]:
    """8-bit pixels, each from its own seed."""
    settings = {"height": SIZE, "width": SIZE, "num_inference_steps": steps, "max_sequence_length": _TEXT_TOKENS}
    images = (run_seeded(pipe, settings | {"prompt": each}, seed) for seed, each in enumerate(prompts, first_seed))
    return [(255 * torch.from_numpy(each)).round().to(torch.uint8)[None] for each in images]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--ablate", action="store_true")
    options = parser.parse_args()
    pipe = FluxPipeline.from_pretrained(PIPELINE, dtype=torch.bfloat16)
    pipe.transformer.float()  # Only it is widened, since a pipeline in fp32 would draw other noise.
    pipe.transformer.register_forward_pre_hook(lambda _, *given: cast_floats(given, torch.float32), with_kwargs=True)
    pipe.transformer.register_forward_hook(lambda _, __, output: cast_floats(output, torch.bfloat16))
    pipe.set_progress_bar_config(disable=True)
    pipe.vae.float().decoder.register_forward_pre_hook(lambda _, given: cast_floats(given, torch.float32))
    calls: list[Any] = []
    with pipe.transformer.register_forward_hook(lambda _, __, *call: calls.append(call), with_kwargs=True):
        expected = generate(pipe, _PROMPTS, options.steps)
    calls = cast_floats(calls[::3], torch.bfloat16)
    with tempfile.TemporaryDirectory() as scratch:
        with trt_attn.capture(pipe, capture := Path(scratch, "capture"), step="all"):
            generate(pipe, _CALIBRATION, options.steps, first_seed=100)
        print(f"The demo model on ort-cpu, {len(_PROMPTS)} prompts at {SIZE}x{SIZE}, {options.steps} steps\n")
        print("| Linear layers | Median PSNR, dB | Mean | Lowest | Mean SSIM | One step's error |\n" + "|---" * 6 + "|")
        for label, format, calibrated, changes in _ROWS:
            if changes and not options.ablate:
                continue
            with ExitStack() as patches:
                for name, value in changes.items():
                    patches.enter_context(mock.patch.object(quantize_weight, name, value))
                folder = Path(scratch, "bundle")
                trt_attn.export(PIPELINE, folder, quantize=format, calibration=capture if calibrated else None)
            pipe.transformer = trt_attn.load(folder, backend="ort-cpu")
            images = generate(pipe, _PROMPTS, options.steps)
            psnr, ssim = (list(map(score, images, expected)) for score in (similarity.psnr, similarity.ssim))
            error = mean(relative_error(pipe.transformer(**call)[0], output[0]) for call, output in calls)
            scores = " | ".join(f"{each(psnr):.1f}" for each in (median, mean, min))
            print(f"| {label} | {scores} | {mean(ssim):.4f} | {error:.2%} |", flush=True)


if __name__ == "__main__":
    main()
