"""The device that a backend runs on."""

import torch

from trt_attn.backends.base import Unavailable
from trt_attn.errors import InputError, one_of
from trt_attn.plugins.cuda import device as driver

AnyDevice = str | int | torch.device | None


def parse(device: AnyDevice) -> torch.device | None:
    if device is None:
        return None
    try:
        place = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"Cannot read the device {device!r}; use cpu, cuda or cuda:N.") from error
    one_of("device", place.type, ("cpu", "cuda"))
    return place


def gpu_index(place: torch.device | None) -> int:
    """The index of `place`, or else of the current GPU. Raises `Unavailable` if there is no GPU to use."""
    if place and place.type == "cpu":
        raise Unavailable("the device is cpu")
    if not driver.gpus():
        raise Unavailable("no NVIDIA GPU was found")
    if place is None or place.index is None:
        return torch.cuda.current_device() if torch.cuda.is_available() else driver.current_gpu().index
    if place.index >= len(driver.gpus()):
        raise InputError(f"There is no cuda:{place.index}; use cuda:0 to cuda:{len(driver.gpus()) - 1}.")
    return place.index


def cuda(index: int) -> torch.device:
    """The PyTorch device for GPU `index`. Raises `Unavailable` if PyTorch has no CUDA."""
    if not torch.cuda.is_available():
        raise Unavailable("this PyTorch has no CUDA (install a CUDA build of it)")
    return torch.device("cuda", index)
