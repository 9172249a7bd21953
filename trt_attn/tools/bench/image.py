"""Times whole images with a bundle's pipeline, and each component's share of one."""

import time
from collections import Counter, defaultdict
from typing import Any

import torch
from torch import nn

import trt_attn
from trt_attn import progress
from trt_attn.errors import InputError
from trt_attn.families.pipelines import no_progress_bars, run_seeded
from trt_attn.formats.bundle import Bundle
from trt_attn.sizes import Size
from trt_attn.skipping.config import ForecastConfig
from trt_attn.tools.bench.step_report import ImageTiming, Share

_PROMPT = "a red boat"
_MOST_ROUNDS, _SECONDS_TO_SPEND = 5, 20
_WARM_UP_STEPS = 1


class _Stopwatch:
    """Adds up the time inside each of a pipeline's models. On a GPU it waits for the work at both ends of a call."""

    def __init__(self, pipe: Any, device: torch.device) -> None:
        self._device = device
        self.seconds: dict[str, float] = defaultdict(float)
        self.calls: Counter[str] = Counter()
        for name, part in pipe.components.items():
            if isinstance(part, nn.Module):
                # A pipeline calls a VAE's `encode` and `decode`, which run no hook of the VAE itself.
                for path in ("encoder", "decoder") if hasattr(part, "decode") else ("",):
                    self._watch(name, part.get_submodule(path))

    def now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()

    def reset(self) -> None:
        self.seconds.clear()
        self.calls.clear()

    def _watch(self, name: str, module: nn.Module) -> None:
        def start(*_: Any) -> None:
            self.seconds[name] -= self.now()

        def stop(*_: Any) -> None:
            self.seconds[name] += self.now()
            self.calls[name] += 1

        module.register_forward_pre_hook(start)
        module.register_forward_hook(stop)


def time_image(
    bundle: Bundle,
    size: Size,
    text_tokens: int,
    frames: int,
    device: torch.device,
    forecast: ForecastConfig | None,
    sparsity: float | None,
) -> ImageTiming:
    """Make images as `load_pipeline` does by default, and return the median one's timing. `frames` is for a video.

    Raises TrtAttnError if the pipeline cannot load, or cannot run from a prompt alone.
    """
    family = bundle.manifest.family()
    with no_progress_bars():
        pipe = trt_attn.load_pipeline(bundle.path, device=device, forecast=forecast, sparsity=sparsity)
    if (traits := family.pipelines.get(type(pipe).__name__)) is None:
        raise InputError(f"{type(pipe).__name__} needs an input image")
    pipe.set_progress_bar_config(disable=True)
    tuned = bundle.manifest.tuned
    steps = tuned.steps if tuned else traits.default_steps(pipe, family.config)
    arguments = traits.arguments(pipe, _PROMPT, size, steps, text_tokens, traits.default_guidance(pipe, family.config))
    arguments |= {"num_frames": frames} if family.makes_video else {}
    stopwatch = _Stopwatch(pipe, device)
    rounds: list[tuple[float, list[Share]]] = []
    with progress.task("Timing whole images"):
        run_seeded(pipe, arguments | {"num_inference_steps": _WARM_UP_STEPS}, 0)
        while len(rounds) < _MOST_ROUNDS and sum(seconds for seconds, _ in rounds) < _SECONDS_TO_SPEND:
            stopwatch.reset()
            start = stopwatch.now()
            run_seeded(pipe, arguments, 0)
            total = stopwatch.now() - start
            shares = [
                Share(name, getattr(pipe.components[name], "backend", "PyTorch"), stopwatch.calls[name], seconds)
                for name, seconds in stopwatch.seconds.items()
            ]
            rounds.append((total, shares))
    total, shares = sorted(rounds, key=lambda timed: timed[0])[len(rounds) // 2]
    return ImageTiming(steps, len(rounds), total, shares)
