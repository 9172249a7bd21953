"""Gives the `torch.library` ops their kernels: the C++ ones on CPU tensors, the CUDA ones on CUDA tensors."""

import logging
from collections.abc import Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor

from trt_attn.ops import TORCH_OPS, dtypes, torch_ops
from trt_attn.ops.attention_merge import attention_merge
from trt_attn.ops.backward import BackwardOp
from trt_attn.ops.contract import Op, Spec
from trt_attn.ops.flash_attention import flash_attention
from trt_attn.ops.qk_norm_rope import fused_qk_norm_rope
from trt_attn.plugins.cuda import device, launcher, selfcheck
from trt_attn.plugins.cuda.plan import plan
from trt_attn.plugins.cuda.variant import Target, Variant, steps
from trt_attn.plugins.ort import cpu_kernels

__all__ = ["attention_merge", "flash_attention", "fused_qk_norm_rope"]

log = logging.getLogger(__name__)


@lru_cache(maxsize=1024)
def _variant(op: Op, inputs: tuple[Spec, ...], index: int) -> Variant | None:
    """The variant to run, or None to use the op's reference. Only a non-deterministic backward op can get None."""
    variants = _planned(op, inputs, index)
    gpu = device.gpus()[index]
    if op.deterministic or not isinstance(op, BackwardOp):
        return next(selfcheck.passing(op, inputs, variants, gpu))
    if not (passing := next((variant for variant in variants if selfcheck.passes(op, inputs, variant, gpu)), None)):
        log.warning("%s runs as PyTorch's ops in float64 instead, which is far slower. Run `trt-attn doctor`.", op.name)
    return passing


def check_covered(op: Op, inputs: Sequence[Spec], index: int) -> None:
    """Raise now if GPU `index` has no kernel for a call with these inputs, whatever their batch and lengths."""
    _planned(op, tuple(Spec(spec.dtype, (None, None, *spec.shape[2:])) for spec in inputs), index)


@lru_cache(maxsize=1024)
def _planned(op: Op, inputs: tuple[Spec, ...], index: int) -> list[Variant]:
    return plan(op, inputs, Target.of(device.gpus()[index].arch))


def run_variant(variant: Variant, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """Launch on contiguous CUDA tensors, on PyTorch's current stream."""
    index = inputs[0].get_device()
    stream = torch.cuda.current_stream(index).cuda_stream
    inputs = [x.clone() if x.data_ptr() % launcher.ALIGNMENT else x for x in inputs]
    allocate = partial(inputs[0].new_empty, dtype=torch.int32)
    for kernel, size, reads, writes in steps(variant, [x.shape for x in inputs], inputs, outputs, allocate):
        launcher.launch(kernel, size, [x.data_ptr() for x in reads], [x.data_ptr() for x in writes], index, stream)


def _run_on_cuda(op: Op, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    if variant := _variant(op, tuple(map(dtypes.spec_of, inputs)), inputs[0].get_device()):
        run_variant(variant, inputs, outputs)
    else:
        for output, exact in zip(outputs, op.reference(inputs), strict=True):
            output.copy_(exact)


for _kind in TORCH_OPS:
    torch_ops.attach(_kind, "cpu", cpu_kernels.run)
    torch_ops.attach(_kind, "cuda", _run_on_cuda)
