"""One denoising step: a runner of the whole model, behind the checks that every call must pass."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trt_attn.backends.limits import Limits
from trt_attn.backends.runner import Feed, Runner
from trt_attn.backends.signature import OUTPUT, Signature


@dataclass(frozen=True)
class Step:
    """Takes tensors from any device. The result is on `device`, and is the caller's to keep."""

    backend: str
    device: torch.device
    signature: Signature
    runner: Runner
    limits: Limits | None = None

    def __call__(self, feed: Feed) -> Tensor:
        dimensions = self.signature.measure(feed)
        if self.limits:
            self.limits.check(dimensions)
        return self.runner.infer(feed)[OUTPUT]
