"""The machine that `tune` chooses for, and how well this one can stand for it."""

from dataclasses import dataclass
from typing import Self

import torch

from trt_attn.backends.tensorrt.toolchain import lacking_for_tensorrt
from trt_attn.plugins.cuda import device, variant
from trt_attn.quantization.hardware import capability, formats_for


@dataclass(frozen=True)
class Target:
    name: str  # a GPU's architecture, or "cpu"
    backend: str  # that draws the candidates here
    is_measured: bool  # whether that backend's speed is the target's
    formats: tuple[str, ...] = ()  # that the target multiplies in
    precisions: tuple[str, ...] = ()  # attention's 8-bit ones, that both the target and the backend have
    notes: tuple[str, ...] = ()

    @classmethod
    def find(cls, arch: str | None) -> Self:
        """The GPU `arch`, "cpu", or by default this machine's own. Raises TrtAttnError for an unknown one."""
        if arch == "cpu":
            return cls("cpu", "ort-cpu", True)
        local = device.current_gpu().arch if torch.cuda.is_available() else None
        if not (wanted := arch or local):
            note = "This machine has no GPU, and a CPU gains nothing from quantising. To tune for a GPU, give --arch."
            return cls("cpu", "ort-cpu", True, notes=(note,))
        name = f"sm_{variant.Target.of(wanted).number}"
        formats, notes = tuple(formats_for(name)), []
        is_measured = local is not None and capability(local) == capability(name) and not lacking_for_tensorrt()
        backend = "tensorrt" if is_measured else "ort-cuda" if local else "ort-cpu"
        if not is_measured:
            notes.append(f"TensorRT on {name} does not run here, so speeds are counted work, and not measured.")
        shows_fp8 = local is not None and "fp8" in formats_for(local)
        if "fp8" in formats and not shows_fp8:
            notes.append("Attention in fp8 was not tried, since only a GPU that has fp8 can show what it costs.")
        precisions = ("fp8",) if "fp8" in formats and shows_fp8 else ()
        return cls(name, backend, is_measured, formats, precisions, tuple(notes))
