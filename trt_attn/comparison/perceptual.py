"""LPIPS with AlexNet, where the `lpips` extra is installed and AlexNet's weights are in PyTorch's cache."""

import warnings
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

Lpips = Callable[[Tensor, Tensor], float | None]  # of uint8 [frames, height, width, channels]

_WEIGHTS = "alexnet-owt-7be5be79.pth"  # torchvision's name for them
_SMALLEST_SIDE = 31  # AlexNet's pooling leaves nothing of a smaller image.


def load_lpips(notes: list[str]) -> Lpips | None:
    """The metric, or None. It downloads nothing, and adds to `notes` how to get weights that are missing."""
    if find_spec("lpips") is None:
        return None
    if not Path(torch.hub.get_dir(), "checkpoints", _WEIGHTS).is_file():
        notes.append("LPIPS needs AlexNet's weights. To download them, run: python -c 'import lpips; lpips.LPIPS()'")
        return None
    import lpips

    with warnings.catch_warnings(action="ignore", category=UserWarning):  # It uses torchvision's older keywords.
        network = lpips.LPIPS(net="alex", verbose=False)

    @torch.no_grad()
    def distance(first: Tensor, second: Tensor) -> float | None:
        if min(first.shape[1:3]) < _SMALLEST_SIDE:
            return None
        frames = (pixels[..., :3].permute(0, 3, 1, 2).split(1) for pixels in (first, second))
        pairs = zip(*frames, strict=True)
        return sum(network(one / 255, other / 255, normalize=True).item() for one, other in pairs) / len(first)

    return distance
