"""PSNR and SSIM of 8-bit images or videos, as scikit-image computes them by default."""

import math

import torch
from torch import Tensor

_PEAK = 255
_WINDOW = 7  # pixels along each side
_C1, _C2 = (0.01 * _PEAK) ** 2, (0.03 * _PEAK) ** 2


def psnr(first: Tensor, second: Tensor) -> float:
    """The PSNR in dB over all elements. Infinite for equal pixels."""
    error = (first.double() - second.double()).square().mean().item()  # In 8 bits, the difference would wrap.
    return 10 * math.log10(_PEAK**2 / error) if error else math.inf


def frame_psnrs(first: Tensor, second: Tensor) -> list[float]:
    """The PSNR of each frame of `[frames, height, width, channels]`."""
    return list(map(psnr, first, second))


def sound_psnr(actual: Tensor, expected: Tensor) -> float:
    """The PSNR in dB, with the loudest expected sample as the peak, so that a quiet sound is no easier to match."""
    if not (error := (actual.double() - expected.double()).square().mean().item()):
        return math.inf
    peak = expected.abs().max().item()
    return 10 * math.log10(peak**2 / error) if peak else -math.inf


def ssim(first: Tensor, second: Tensor) -> float:
    """The SSIM of `[frames, height, width, channels]`: the mean over every whole window of each frame and channel."""
    return sum(map(_frame_ssim, first, second)) / len(first)


def _frame_ssim(first: Tensor, second: Tensor) -> float:
    x, y = (frame.double().permute(2, 0, 1) for frame in (first, second))
    mean_x, mean_y, xx, yy, xy = torch.nn.functional.avg_pool2d(torch.stack([x, y, x * x, y * y, x * y]), _WINDOW, 1)
    unbiased = _WINDOW**2 / (_WINDOW**2 - 1)
    product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
    luminance = (2 * product + _C1) / (squares + _C1)
    structure = (2 * unbiased * (xy - product) + _C2) / (unbiased * (xx + yy - squares) + _C2)
    return (luminance * structure).mean().item()
