"""The real jobs at a small size, through the real launcher into the interpreter, without what a bare machine lacks."""

import os
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

_ABSENT = (
    "accelerate diffusers huggingface_hub hypothesis onnxruntime onnxscript polygraphy psutil pydantic rich "
    "safetensors tensorrt tensorrt_rtx transformers tritonclient typer"
)


def _skip(reason):
    pytest.skip(reason)


def plan():
    sys.modules.update(dict.fromkeys(_ABSENT.split()))
    import torch

    from trt_attn.plugins import ort
    from trt_attn.plugins.ort import cpu_kernels

    assert ort.__file__.startswith(os.environ["PYTHONPATH"].split(os.pathsep)[0]), "the installed package was used"
    patch = pytest.MonkeyPatch()
    patch.setattr(cpu_kernels, "run", lambda *arguments: jobs.pytorch._run_on_cuda(*arguments))

    from tests import cases
    from tests.gpu_check import jobs
    from tests.plugins.cuda.stand_ins import InterpretedCuPy, pretend_gpu
    from trt_attn.backends import timing

    pretend_gpu(patch, "sm_90a")
    patch.setattr(jobs.selfcheck, "forget_verdicts", lambda: None)  # Other tests share the cache.
    patch.setattr(torch.cuda, "current_stream", lambda index: SimpleNamespace(cuda_stream=0))
    patch.setattr(timing, "_WARM_UP_ROUNDS", 0)
    cupy, address_of, seen = InterpretedCuPy(patch), torch.Tensor.data_ptr, {}

    def data_ptr(tensor):
        seen[id(tensor)] = tensor
        cupy.tensors = list(seen.values())
        return address_of(tensor)

    patch.setattr(torch.Tensor, "data_ptr", data_ptr)

    # One kernel's answer is spoiled, to show that the jobs can fail.
    run_variant, wrong = jobs.pytorch.run_variant, cases.merge("fp16")

    def run_and_spoil(variant, inputs, outputs):
        run_variant(variant, inputs, outputs)
        if outputs[0].dtype == torch.float16:
            outputs[0][0, 0] *= 2

    patch.setattr(jobs.pytorch, "run_variant", run_and_spoil)
    setup = jobs.Setup("cpu", lambda: None, timing.wall_clock, heads=1, token_counts=[8], reruns=1, rounds=1)
    setup = replace(setup, edge_cases=[wrong, cases.merge(queries=0)], tests=[(_skip, "why")], kernel_seconds=60)
    return jobs.describe(), jobs.jobs(setup)
