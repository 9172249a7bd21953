"""The error of 8-bit attention on DINOv2's real activations, against float64. Exits with 1 if a target is missed.

Usage: python -m benchmarks.attention_8_bits [--size 224]

It downloads facebook/dinov2-small, and takes four photographs from scikit-image. The CPU rounds as a GPU does.
"""

import argparse
from statistics import mean
from typing import Any

import torch
from skimage import data, transform
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import AutoModel

import trt_attn
from trt_attn.ops.accuracy import EIGHT_BIT_TARGETS, relative_error

PHOTOGRAPHS = data.astronaut, data.chelsea, data.coffee, data.rocket
IMAGENET_MEAN, IMAGENET_STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
sdpa = torch.nn.functional.scaled_dot_product_attention


class Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.layers: list[list[Tensor]] = []  # Q, K and V in bf16, with heads before tokens

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is sdpa:
            self.layers.append([x.bfloat16() for x in args[:3]])
        return func(*args, **(kwargs or {}))


def activations(size: int) -> list[list[Tensor]]:
    model = AutoModel.from_pretrained("facebook/dinov2-small").eval()
    images = torch.stack([torch.tensor(transform.resize(load(), (size, size))).float() for load in PHOTOGRAPHS])
    with torch.no_grad(), Recorder() as recorder:
        model(((images - IMAGENET_MEAN) / IMAGENET_STD).permute(0, 3, 1, 2))
    return recorder.layers


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--size", type=int, default=224, help="of each side, in pixels")
    layers = activations(parser.parse_args().size)
    exact = [sdpa(*(x.double() for x in qkv)).transpose(1, 2) for qkv in layers]
    print(f"Relative error of the output; {len(layers)} layers, {exact[0].shape[1]} tokens, {len(PHOTOGRAPHS)} images.")
    missed = False
    for precision in ("bf16", *EIGHT_BIT_TARGETS):
        ours = [trt_attn.flash_attention(*(x.transpose(1, 2) for x in qkv), precision=precision) for qkv in layers]
        errors = list(map(relative_error, ours, exact))
        one_image = max(map(relative_error, torch.cat(ours), torch.cat(exact)))
        line = f"{precision}: mean {mean(errors):.2%}, worst layer {max(errors):.2%} ({one_image:.2%} on one image)"
        if targets := EIGHT_BIT_TARGETS.get(precision):
            is_met = mean(errors) <= targets[0] and max(errors) <= targets[1]
            line += f"; the targets of {targets[0]:.0%} and {targets[1]:.0%} are {'met' if is_met else 'MISSED'}"
            missed |= not is_met
        print(line)
    raise SystemExit(missed)
