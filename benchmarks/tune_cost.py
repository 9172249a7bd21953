"""How long `tune` takes on the demo model, exports aside, against drawing its prompts once in PyTorch.

python -m benchmarks.tune_cost [--arch sm_89] [--min-psnr 38]
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from diffusers import FluxPipeline
from rich.console import Console

import trt_attn
from trt_attn.backends.timing import describe_cpu, wall_clock
from trt_attn.tools.demo import PIPELINE
from trt_attn.tools.demo.shapes import SIZE, SUBJECTS

PROMPTS = [f"a {colour} {shape}" for colour, shape in SUBJECTS[::3]]
STEPS, TARGET = 28, 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arch", default="sm_89")
    parser.add_argument("--min-psnr", type=float, default=38)
    options = parser.parse_args()

    pipe = FluxPipeline.from_pretrained(PIPELINE, dtype=torch.bfloat16)
    pipe.set_progress_bar_config(disable=True)
    once = wall_clock(lambda: [pipe(prompt, height=SIZE, width=SIZE, num_inference_steps=STEPS) for prompt in PROMPTS])

    export, export_seconds = trt_attn.export, []

    def timed_export(*arguments: Any, **keywords: Any) -> Path:
        start = time.perf_counter()
        folder = export(*arguments, **keywords)
        export_seconds.append(time.perf_counter() - start)
        return folder

    with tempfile.TemporaryDirectory() as scratch, mock.patch.object(trt_attn, "export", timed_export):
        start = time.perf_counter()
        report = trt_attn.tune(
            PIPELINE, Path(scratch, "tuned"), prompts=PROMPTS, size=SIZE, steps=STEPS, **vars(options)
        )
        tuning = time.perf_counter() - start - sum(export_seconds)
    Console().print(report)
    verdict = "met" if tuning <= TARGET * once else "missed"
    print(f"\nOn {describe_cpu()}, drawing {len(PROMPTS)} prompts once took {once:.1f} s.")
    print(f"Tuning took {tuning:.1f} s, or {tuning / once:.1f} times that. The target is {TARGET}: {verdict}.")
    print(f"Its {len(export_seconds)} exports took {sum(export_seconds):.0f} s more.")


if __name__ == "__main__":
    main()
