"""The backward pass's PTX in the interpreter, from `backward()` through the planner and the CuPy launcher."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.cases import assert_correct, attention, case_id, rope
from tests.finite_masks import assert_like_pytorch, finite_mask_problem, output_and_gradients
from tests.gradients import (
    ATTENTION_GRADIENT_CASES,
    GRADIENT_CASES,
    assert_gradients_correct,
    backward_node,
    backward_problem,
    gradients,
)
from tests.plugins.cuda.interpreted import interpret, variants
from tests.plugins.cuda.stand_ins import InterpretedCuPy, pretend_gpu
from tests.plugins.cuda.test_kernels import ARCHS, sparse
from tests.ptx import Profile
from trt_attn import TrtAttnError
from trt_attn.ops import TORCH_OPS, torch_ops
from trt_attn.ops.backward import BACKWARD_OPS, AttentionDelta, QKNormRopeBackward
from trt_attn.ops.contract import Spec
from trt_attn.ops.split_lse import with_lse
from trt_attn.plugins import pytorch
from trt_attn.plugins.cuda import selfcheck
from trt_attn.plugins.cuda.plan import plan
from trt_attn.plugins.cuda.variant import Target

pytestmark = pytest.mark.slow


class BackwardOnCuda(TorchDispatchMode):
    """Gives the backward operators the kernel that CUDA tensors get. `launched` has each one's op and variant."""

    def __init__(self, monkeypatch, arch, kinds=BACKWARD_OPS):
        super().__init__()
        pretend_gpu(monkeypatch, arch)
        self.kinds = kinds
        self.cupy, self.launched, run_variant = InterpretedCuPy(monkeypatch), [], pytorch.run_variant

        def run(variant, inputs, outputs):
            self.cupy.tensors = [x.detach() for x in (*inputs, *outputs)]
            run_variant(variant, inputs, [x.fill_(torch.nan) for x in outputs])
            assert self.cupy.launches[-1][0] == variant.name
            self.launched.append((self.op, variant))

        monkeypatch.setattr(pytorch, "run_variant", run)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=0))
        for name in ("_variant", "_planned"):
            monkeypatch.setattr(pytorch, name, getattr(pytorch, name).__wrapped__)

    def kernel(self, op, inputs, outputs):
        self.op = op
        pytorch._run_on_cuda(op, inputs, outputs)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        for kind in self.kinds:
            if function is torch_ops.operator(kind).default:
                return torch_ops._run(kind, self.kernel, *args, **kwargs)
        return function(*args, **kwargs or {})


ON_HOPPER = [x for x in ATTENTION_GRADIENT_CASES if "wgmma" in plan(*backward_node(x), Target.of("sm_90a"))[0].name]


@pytest.mark.parametrize(
    ("arch", "case"),
    [*(("sm_89", case) for case in GRADIENT_CASES), *(("sm_90a", case) for case in ON_HOPPER)],
    ids=case_id,
)
def test_the_error_is_within_twice_pytorchs(arch, case, monkeypatch):
    """In fp32 the forward pass runs on CUDA too: the scores' rounding cancels only against its own log-sum-exp."""
    with BackwardOnCuda(monkeypatch, arch, TORCH_OPS if case.specs[0].dtype == "fp32" else BACKWARD_OPS) as mode:
        found = gradients(case)
    assert ("wgmma" in mode.launched[-1][1].name) == (arch == "sm_90a")
    assert_gradients_correct(case, found)


@pytest.mark.parametrize("arch", ["sm_89", "sm_90a"])
def test_after_the_cuda_forward_pass_when_few_keys_take_all_the_weight(arch, monkeypatch):
    """That pass rounds P, which reaches the gradients through `delta`."""
    case = attention(queries=40, keys=150, scale=1.0, skewed=True)
    with BackwardOnCuda(monkeypatch, arch, TORCH_OPS) as mode:
        found = gradients(case)
    assert len(mode.launched) == 3
    assert_gradients_correct(case, found)


@pytest.mark.parametrize(
    ("arch", "hidden", "key_mask"),
    [
        ("sm_89", ("fp32", "fp32", -1e4), False),
        ("sm_90a", ("bf16", "bf16", -1e9), False),
        ("sm_90a", ("bf16", "bf16", "min"), True),
    ],
)
def test_rows_that_a_finite_mask_hides_wholly(arch, hidden, key_mask, monkeypatch):
    problem = finite_mask_problem(*hidden, padding=70 if key_mask else 23, key_mask=key_mask)
    with BackwardOnCuda(monkeypatch, arch, TORCH_OPS) as mode:
        found = output_and_gradients(pytorch.flash_attention, *problem)
    assert len(mode.launched) == 3
    assert_like_pytorch(problem, found)


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_a_split_lse_passes_the_self_checks_test_and_changes_no_bit_of_the_output(precision):
    case = attention(keys=150, mask=("bf16", (33, 150)), precision=precision, partial=1)
    op, inputs = with_lse(case.op, case.specs[3]), case.inputs()
    out, lse = interpret(op, inputs, arch="sm_90a")
    assert_correct(op, inputs, [out, lse])
    assert not op.tolerance_checks(inputs)[1](lse + 0.1)
    assert torch.equal(out, interpret(case.op, inputs, arch="sm_90a")[0])


def test_pytorchs_ops_that_stand_in_round_a_finite_mask_as_the_forward_kernel_did(monkeypatch):
    mode, problem = BackwardOnCuda(monkeypatch, "sm_90a"), finite_mask_problem("fp32", "fp32", -1e9)
    monkeypatch.setattr(selfcheck, "failure", lambda *_: "wrong")
    with mode:
        found = output_and_gradients(pytorch.flash_attention, *problem)
    assert mode.launched == []
    assert_like_pytorch(problem, found)


@pytest.mark.parametrize(
    ("arch", "dtype", "dim"), [("sm_80", "fp32", 256), ("sm_100", "bf16", 128), ("sm_120", "fp32", 128)]
)
def test_other_architectures(arch, dtype, dim):
    op, inputs = backward_problem(attention(dtype, dim=dim, queries=9, keys=9))
    assert_correct(op, inputs, interpret(op, inputs, arch=arch))


@pytest.mark.parametrize("arch", ["sm_89", "sm_90a"])
@pytest.mark.parametrize("case", [attention(queries=0), attention(keys=0)], ids=case_id)
def test_attention_over_nothing_has_zero_gradients(arch, case):
    assert not any(x.any() for x in interpret(*backward_problem(case), arch=arch))


@pytest.mark.parametrize(("arch", "precision"), [("sm_90a", None), ("sm_89", None), ("sm_89", "fp32")])
def test_partial_gradients_are_not_rounded(arch, precision):
    op, inputs = backward_problem(attention(partial=1, precision=precision))
    outputs = interpret(op, inputs, arch=arch)
    assert_correct(op, inputs, outputs)
    assert not any(torch.equal(x, x.bfloat16().float()) for x in outputs)


def test_keys_past_the_end_stay_out_when_every_score_is_far_below_zero():
    case = attention("fp16", batch=2, heads=4, kv_heads=2, queries=5, keys=9, scale=-0.2)
    (op, _), (q, k, v) = backward_node(case), case.inputs()
    inputs = op.inputs_for([q + 3, k + 3, v], q)
    assert inputs[4].max() < -90
    assert_correct(op, inputs, interpret(op, inputs, arch="sm_90a"))


def test_bits_do_not_depend_on_batch_place_variant_or_the_order_of_warps_and_blocks():
    op, inputs = backward_problem(attention(batch=2, heads=2, kv_heads=1, queries=140, keys=140, causal=1))
    first, *others = variants(op, inputs, "sm_90a")
    together, last = interpret(op, inputs, first), [x[1:] for x in inputs]
    assert len(others) == 2
    for variant in (first, *others):
        alone = interpret(op, last, variant, reverse=True)
        assert all(torch.equal(x[1:], y) for x, y in zip(together, alone, strict=True)), variant.name


@pytest.mark.parametrize("dim", [128, 256])
@pytest.mark.parametrize("how", ["keyword", "PyTorch's switch", "the switch after the forward pass", "not at all"])
def test_deterministic_reaches_the_launched_backward_kernels(how, dim, monkeypatch, request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    case = rope(batch=1, tokens=3, heads=1, dim=dim, deterministic=how == "keyword")
    qkv, *rest = case.inputs()
    torch.use_deterministic_algorithms(how == "PyTorch's switch")
    q, k, v = torch_ops.call(case.op, [qkv.requires_grad_(), *rest])
    out = pytorch.flash_attention(q, k, v, deterministic=how == "keyword")
    torch.use_deterministic_algorithms("switch" in how)
    with BackwardOnCuda(monkeypatch, "sm_90a") as mode:
        out.sum().backward()
    assert [(type(op), op.deterministic) for op, _ in mode.launched] == [(x, how != "not at all") for x in BACKWARD_OPS]
    assert f"d{dim}_" in mode.launched[1][1].name


def test_if_no_kernel_passes_pytorchs_ops_stand_in_with_a_warning_unless_deterministic(monkeypatch, caplog):
    mode = BackwardOnCuda(monkeypatch, "sm_90a")
    monkeypatch.setattr(selfcheck, "failure", lambda *_: "wrong")
    for case in (ATTENTION_GRADIENT_CASES[3], rope(text=2)):
        with mode:
            found = gradients(case)
        assert_gradients_correct(case, found)
    assert mode.launched == []
    assert all(f"{kind.__name__} runs as PyTorch's ops" in caplog.text for kind in BACKWARD_OPS)
    with mode, pytest.raises(TrtAttnError, match="kernel that keeps the requested promises"):
        gradients(attention(deterministic=1))


def small_nodes():
    gradient = Spec("bf16", (1, 3, 1, 128))
    cases = [rope(batch=1, tokens=3, heads=1, **form) for form in ({}, {"tables": (1, 1)}, {"rope": "none"})]
    norm_ropes = [(QKNormRopeBackward(**case.op.attributes()), case.specs + (gradient,) * 3) for case in cases]
    return [(AttentionDelta(), (Spec("fp32", gradient.shape), gradient)), *norm_ropes]


@pytest.mark.parametrize("node", [*small_nodes(), backward_node(attention())], ids=lambda node: node[0].name)
def test_the_self_checks_sample_passes_and_a_small_fault_does_not(node):
    op, inputs = node[0], node[0].sample_inputs(node[1])
    outputs = interpret(op, inputs, arch="sm_90a", reverse=True)
    assert_correct(op, inputs, outputs)
    assert not any(check(x * 1.02) for check, x in zip(op.tolerance_checks(inputs), outputs, strict=True))


@pytest.mark.parametrize("arch", ["sm_89", "sm_90a"])
def test_no_bank_conflicts(arch):
    interpret(*backward_problem(attention(dim=128, queries=70)), arch=arch, profile=(profile := Profile()))
    assert profile.shared_accesses > 100
    assert not profile.bank_conflicts


@pytest.mark.parametrize("arch", ["sm_89", "sm_90a"])
def test_the_last_sample_of_tensors_past_2_to_the_31_elements(arch):
    batch, shape = 2**20 + 1, {"queries": 20, "keys": 20, "dim": 128}
    (op, small), specs = backward_problem(attention(**shape)), backward_node(attention(batch=batch, **shape))[1]
    inputs, outputs = list(map(sparse, specs)), list(map(sparse, op.outputs(specs)))
    for large, x in zip(inputs, small, strict=True):
        large[-1:] = x
    interpret(op, inputs, arch=arch, outputs=outputs, last_of=batch)
    assert_correct(op, small, [x[-1:] for x in outputs])


@pytest.mark.parametrize("arch", ARCHS)
def test_every_head_size_up_to_256_has_a_kernel_and_others_are_refused(arch):
    for dtype in ("bf16", "fp32"):
        assert all(plan(*backward_node(attention(dtype, dim=dim)), Target.of(arch)) for dim in range(8, 257, 8))
    with pytest.raises(TrtAttnError, match="backward pass on CUDA has no .* head size 512"):
        plan(*backward_node(attention(dim=512)), Target.of(arch))
