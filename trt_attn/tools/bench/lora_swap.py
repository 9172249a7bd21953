"""A swap between LoRAs of the largest rank that a bundle takes, on every linear layer."""

import itertools
from collections.abc import Callable

import torch

from trt_attn.backends.step import Step
from trt_attn.lora.factors import Factors, LayerFactors


def swapper(step: Step) -> Callable[[], None]:
    """Make a function that swaps LoRAs. Each call sends all the factors from the CPU again, and waits for the GPU."""
    inputs = step.lora_inputs
    generator = torch.Generator().manual_seed(0)
    scales = itertools.cycle((1.0, 0.5))
    assert inputs is not None

    def small(*shape: int) -> torch.Tensor:
        return (torch.randn(shape, generator=generator) / 1024).to(inputs.dtype)

    weights = {
        layer: LayerFactors(small(rows, inputs.max_rank), small(inputs.max_rank, slot.columns), torch.tensor(1.0))
        for slot in itertools.chain(*inputs.slots.values())
        for layer, rows in slot.layers.items()
    }
    factors = Factors(weights, {})

    def swap() -> None:
        step.set_loras([(factors, next(scales))])
        if step.device.type == "cuda":
            torch.cuda.synchronize()

    return swap
