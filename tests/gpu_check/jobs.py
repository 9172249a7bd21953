"""The jobs, most telling first. The variants come from the planner, so a new one is picked up by itself."""

import logging
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache, partial
from logging.handlers import BufferingHandler

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests import cases
from tests.gpu_check.worker import Job
from tests.plugins.cuda import test_on_gpu
from trt_attn.backends.timing import Timer, cuda_event_timer, median_seconds
from trt_attn.ops import FlashAttention, SparseAttention, dtypes
from trt_attn.ops.contract import FLUX_HEAD_DIM, FLUX_HEADS
from trt_attn.ops.norm_rope_attention import NormRopeAttention
from trt_attn.ops.torch_ops import call
from trt_attn.plugins import pytorch
from trt_attn.plugins.cuda import catalogue, compiler, device, selfcheck
from trt_attn.plugins.cuda.plan import plan as plan_variants
from trt_attn.plugins.cuda.variant import Target

_COMPILED_TOGETHER = 2 * len(os.sched_getaffinity(0))
_TESTS = (
    (test_on_gpu.test_runs_on_the_current_stream,),
    (test_on_gpu.test_deterministic_bits_across_reruns_and_batches, 128),
    (test_on_gpu.test_tensors_past_2_to_the_31_elements, "bf16"),
    (test_on_gpu.test_tensors_past_2_to_the_31_elements, "fp8"),
    (test_on_gpu.test_norm_and_rope_past_2_to_the_31_elements,),
    *(
        (test_on_gpu.test_every_deterministic_variant_and_the_pair_give_the_same_bits_over_several_waves, precision)
        for precision in ("bf16", "fp8", "int8")
    ),
    *((test_on_gpu.test_gradients_repeat_and_every_variant_gives_the_same_bits, dim) for dim in (128, 256)),
    *((test_on_gpu.test_sparse_attention_at_17000_tokens_and_its_dense_bits, name) for name in ("bf16", "int8")),
    (test_on_gpu.test_leaving_sms_free_changes_no_bit,),
    (test_on_gpu.test_gradients_at_flux_shape,),
    *(
        (test_on_gpu.test_a_models_rope_forward_backward_and_joined_with_attention, model)
        for model in test_on_gpu.MODEL_ROPES
    ),
)


@dataclass(frozen=True, eq=False)
class Setup:
    """A rehearsal has a smaller one."""

    device: str
    synchronize: Callable[[], None]
    timer: Timer
    heads: int = FLUX_HEADS
    token_counts: Sequence[int] = (4608, 16896, 1536)  # FLUX at 1024, 2048 and 512 px
    edge_cases: Sequence[cases.Case] = (*cases.SPARSE_CASES, *cases.CASES, *cases.LONG_CASES)
    tests: Sequence[tuple] = _TESTS
    reruns: int = 5
    rounds: int = 15
    kernel_seconds: float = 10  # after which a few launches count as hung


def plan():
    if not torch.cuda.is_available():
        raise SystemExit("PyTorch finds no NVIDIA GPU. Run this on a machine with one, and a CUDA build of PyTorch.")
    import cupy

    setup = Setup("cuda", torch.cuda.synchronize, cuda_event_timer())
    return f"{describe()}, CuPy {cupy.__version__}. CUDA events, cold cache, median of {setup.rounds}.", jobs(setup)


def describe():
    gpu = device.current_gpu()
    versions = "CUDA driver {}.{}, NVRTC {}.{}".format(*gpu.driver_version, *compiler.nvrtc_version())
    return f"{gpu.name} ({gpu.arch}), {versions}, PyTorch {torch.__version__}"


def jobs(setup):
    first, *others = setup.token_counts
    found = _timed_jobs(setup, first)
    forms = [case for group in _flux_cases(setup.heads, min(setup.token_counts)).values() for case in group]
    found += [_public_job(setup, "First use", case.id, partial(_first_use, setup, case), case) for case in forms]
    for tokens in others:
        found += _timed_jobs(setup, tokens)
    for test, *arguments in setup.tests:
        name = " ".join(map(str, [test.__name__, *arguments]))
        found.append(_public_job(setup, "Tests", name, partial(_test, test, arguments), forms[0]))
    edges = [(case, variant) for case in setup.edge_cases for variant in _variants(case)]
    return found + _variant_jobs(setup, "Edge cases", edges, timed=False)


def _public_job(setup, group, name, prepare, case):
    """A job that lets the op choose. It is skipped if the first choice for `case` hung, since waiting costs minutes."""
    variant = plan_variants(case.op, case.specs, Target.of(device.current_gpu().arch))[0]
    return Job(group, name, prepare, 6 * setup.kernel_seconds, variant.name, variant.file)


def _flux_cases(heads, tokens):
    attention = partial(cases.attention, queries=tokens, keys=tokens, heads=heads, dim=FLUX_HEAD_DIM)
    text, shape = min(512, tokens // 2), {"batch": 1, "heads": heads, "dim": FLUX_HEAD_DIM}
    return {
        "Attention": [
            attention(),
            attention(deterministic=1),
            *(attention(precision=name) for name in ("int8", "fp8", "fp32")),
        ],
        "Sparse attention, 75%": [cases.sparse(attention(precision=name), 0.75) for name in ("bf16", "int8")],
        "QK-norm + RoPE": [cases.rope(tokens=tokens - text, text=text, **shape), cases.rope(tokens=tokens, **shape)],
        "Merge": [cases.merge(queries=tokens, **shape)],
    }


def _variants(case):
    return catalogue.every_variant((case.op, case.specs), device.current_gpu().arch)


def _timed_jobs(setup, tokens):
    found = []
    groups = _flux_cases(setup.heads, tokens)
    pairs = [cases.pair(groups["QK-norm + RoPE"][0], precision=each) for each in ("bf16", "fp8")]
    if tokens == setup.token_counts[0]:
        ropes = cases.rope_of_models(batch=1, tokens=tokens, heads=setup.heads)
        groups |= {f"QK-norm + RoPE of {model}": [ropes[model]] for model in ("MiniMax-H3", "LTX-2")}
    for title, forms in (groups | ({"Both as one": pairs} if _variants(pairs[0]) else {})).items():
        group, first_case = f"{title}, {tokens:,} tokens", {}
        for case in forms:
            for variant in _variants(case):
                first_case.setdefault(variant, case)
        found += _variant_jobs(setup, group, [(case, variant) for variant, case in first_case.items()], timed=True)
        peers = _PEERS.get(type(forms[0].op), {"a copy of as many bytes": _copy})
        for name, peer in peers.items():
            found.append(Job(group, name, partial(_peer, setup, forms[0], peer), 6 * setup.kernel_seconds))
    return found


def _variant_jobs(setup, group, pairs, timed):
    found = []
    for index, (case, variant) in enumerate(pairs):
        start = index - index % _COMPILED_TOGETHER
        batch = [each for _, each in pairs[start : start + _COMPILED_TOGETHER]]
        name = variant.name if timed else f"{case.id}: {variant.name}"
        prepare = partial(_variant, setup, case, variant, batch, timed)
        found.append(Job(group, name, prepare, setup.kernel_seconds * (2 if timed else 1), variant.name, variant.file))
    return found


def _variant(setup, case, variant, batch, timed):
    """Against float64, then against its own bits, which a race would change; and only then timed."""
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:  # Never during a timing.
        for kernel in {kernel for each in batch for kernel in each.kernels}:
            if not compiler.cache_path(kernel).exists():
                pool.submit(compiler.compile_variant, kernel)  # One that fails does so again in its own job.
    binary = compiler.compile_variant(variant)
    inputs, checks = _problem(setup, case, setup.device if timed else "cpu")

    def launch():
        outputs = cases.nan_outputs(case.op, inputs, setup.device)
        pytorch.run_variant(variant, inputs, outputs)
        setup.synchronize()
        return outputs

    def run():
        outputs = launch()
        details = [_judge(checks, outputs if timed else [x.cpu() for x in outputs])]
        for _ in range(setup.reruns):
            same = (torch.equal(_bits(a), _bits(b)) for a, b in zip(launch(), outputs, strict=True))
            assert all(same), "a rerun gave other bits"
        if not timed:
            return {"status": "passed", "detail": details[0]}
        seconds = _seconds(setup, partial(pytorch.run_variant, variant, inputs, outputs))
        details += [f"{binary.registers} registers", *_chosen_for(case, variant)]
        return {"status": "passed", "detail": "; ".join([_rate(case, seconds), *details]), "seconds": seconds}

    return run


@lru_cache(maxsize=1)
def _problem(setup, case, reference_device):
    """The inputs on the device, and the checks of the outputs. Only a GPU is quick with float64 at FLUX's size."""
    inputs = [x.to(reference_device) for x in case.inputs()]
    return [x.to(setup.device) for x in inputs], case.op.tolerance_checks(inputs)


def _judge(checks, outputs):
    verdicts = [check(output) for check, output in zip(checks, outputs, strict=True)]
    text = ", ".join(f"{each.measure} {each.value:.1e} (limit {each.limit:.1e})" for each in verdicts)
    assert all(verdicts), text
    return text


def _bits(tensor):
    return tensor.view({2: torch.int16, 4: torch.int32}[tensor.itemsize])


def _chosen_for(case, variant):
    for label, embedded in (("first choice", False), ("first choice of the aot launcher", True)):
        if plan_variants(case.op, case.specs, Target.of(variant.arch, embedded))[:1] == [variant]:
            yield f"{label} when deterministic" if case.op.deterministic else label


def _seconds(setup, work):
    return median_seconds({"work": work}, setup.timer, setup.rounds)["work"]


def _bytes_moved(case):
    specs = (*case.specs, *case.op.outputs(case.specs))
    return sum(math.prod(shape) * dtypes.TORCH[dtype].itemsize for dtype, shape in specs)


def _rate(case, seconds):
    if isinstance(case.op, FlashAttention | NormRopeAttention):
        shape = case.op.outputs(case.specs)[0].shape  # Each timed case has as many keys as queries.
        flops = 4 * math.prod(shape) * shape[1]
        return f"{flops / seconds / 1e12:.1f} TFLOP/s" + " as if dense" * isinstance(case.op, SparseAttention)
    return f"{_bytes_moved(case) / seconds / 1e9:.0f} GB/s"


def _sdpa(backend, setup, case):
    q, k, v = (x.to(setup.device).transpose(1, 2) for x in case.inputs()[:3])

    def work():
        with sdpa_kernel(backend):
            torch.nn.functional.scaled_dot_product_attention(q, k, v)

    return work


def _copy(setup, case):
    source = torch.empty(_bytes_moved(case) // 2, dtype=torch.uint8, device=setup.device)
    return partial(torch.empty_like(source).copy_, source)


def _apart(setup, case):
    inputs = [x.to(setup.device) for x in case.inputs()]
    return lambda: call(case.op.attention, call(case.op.norm_rope, inputs))


_PEERS = {
    FlashAttention: {
        "PyTorch cuDNN": partial(_sdpa, SDPBackend.CUDNN_ATTENTION),
        "PyTorch flash": partial(_sdpa, SDPBackend.FLASH_ATTENTION),
    },
    NormRopeAttention: {"the two ops apart, in bf16": _apart},
}
_PEERS[SparseAttention] = _PEERS[FlashAttention]


def _peer(setup, case, make):
    work = make(setup, case)

    def run():
        try:
            seconds = _seconds(setup, work)
        except RuntimeError as error:  # This build of PyTorch may lack it.
            return {"status": "skipped", "detail": str(error).partition("\n")[0]}
        return {"status": "timed", "detail": _rate(case, seconds), "seconds": seconds}

    return run


def _first_use(setup, case):
    """The public op, with its self-check, which must not have to fall back to another variant."""
    inputs, checks = _problem(setup, case, setup.device)
    selfcheck.forget_verdicts()

    def run():
        logger, warnings = logging.getLogger(selfcheck.__name__), BufferingHandler(1000)
        warnings.setLevel(logging.WARNING)
        logger.addHandler(warnings)
        try:
            outputs = call(case.op, inputs)
        finally:
            logger.removeHandler(warnings)
        setup.synchronize()
        assert not warnings.buffer, warnings.buffer[0].getMessage()
        return {"status": "passed", "detail": _judge(checks, outputs)}

    return run


def _test(test, arguments):
    def run():
        try:
            test(*arguments)
        except pytest.skip.Exception as reason:
            return {"status": "skipped", "detail": str(reason)}
        finally:
            torch.cuda.empty_cache()
        return {"status": "passed", "detail": ""}

    return run
