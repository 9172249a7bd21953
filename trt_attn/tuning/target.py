"""The machine that `tune` chooses for, and how well this one can stand for it."""

from dataclasses import dataclass, replace
from typing import Self

import torch

from trt_attn.backends.tensorrt.toolchain import builds_with_rtx, lacking_for_tensorrt
from trt_attn.ops import FlashAttention
from trt_attn.ops.contract import FLUX_HEAD_DIM, FLUX_HEADS, Spec
from trt_attn.plugins.cuda import device, variant
from trt_attn.plugins.cuda.attention import why_not_8_bits
from trt_attn.quantization.hardware import capability, formats_for

_EIGHT_BITS = "int8", "fp8"  # The first is more exact, and so wins where both count as equally fast.


@dataclass(frozen=True)
class Target:
    name: str  # a GPU's architecture, or "cpu"
    backend: str  # that draws the candidates here
    is_measured: bool  # whether that backend's speed is the target's
    formats: tuple[str, ...] = ()  # that the target multiplies in
    precisions: tuple[str, ...] = ()  # attention's 8-bit ones, that both the target and the backend have
    notes: tuple[str, ...] = ()
    tries_sparsity: bool = True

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
        precisions = tuple(precision for precision in _EIGHT_BITS if _has_kernel(wanted, precision))
        if unseen := [precision for precision in precisions if local and not _has_kernel(local, precision)]:
            notes.append(
                f"Attention in {' and '.join(unseen)} was not tried, since this GPU cannot show what it costs."
            )
        precisions = tuple(precision for precision in precisions if precision not in unseen)
        return cls(name, backend, is_measured, formats, precisions, tuple(notes))

    def with_sparse_attention(self, wanted: bool | None) -> Self:
        """By default, sparsity is tried unless it may give a bundle that cannot be built here, or a slower engine."""
        if wanted is not None or self.is_measured:
            return replace(self, tries_sparsity=wanted is not False)
        if variant.Target.of(self.name).has_tcgen05:
            reason = f"it needs our kernels, which are likely slower than TensorRT's own on {self.name}"
        elif builds_with_rtx():
            reason = "this machine builds with TensorRT-RTX, which refuses it"
        else:
            return self
        note = f"Sparse attention was not tried, since {reason}. To try it all the same, give --sparse-attention."
        return replace(self, tries_sparsity=False, notes=(*self.notes, note))


def _has_kernel(arch: str, precision: str) -> bool:
    qkv = [Spec("bf16", (None, None, FLUX_HEADS, FLUX_HEAD_DIM))] * 3
    return why_not_8_bits(FlashAttention(precision=precision), qkv, variant.Target.of(arch)) is None
