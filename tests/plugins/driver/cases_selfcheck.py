"""The self-check, with the real cuda-bindings and a real child process."""

import ctypes
import os
import sys

import pytest

from tests.cases import Case, assert_correct, attention, case_id, merge, nan_outputs, pair, rope
from tests.gradients import backward_node
from tests.plugins.cuda.stand_ins import InterpretedCuPy
from tests.plugins.driver import stand_in
from trt_attn import TrtAttnError
from trt_attn.plugins.cuda import catalogue, device, launcher, selfcheck, trial
from trt_attn.plugins.cuda.plan import plan
from trt_attn.plugins.cuda.variant import Target
from trt_attn.tools import doctor


@pytest.fixture(autouse=True)
def _no_verdicts():
    selfcheck.forget_verdicts()
    stand_in.launches.clear()
    yield
    stand_in.restart()


def first(case, gpu=None):
    gpu = gpu or device.current_gpu()
    return next(selfcheck.passing(case.op, case.specs, plan(case.op, case.specs, Target.of(gpu.arch)), gpu)).name


def test_the_gpu_is_described():
    assert device.gpus() == (device.Gpu(0, "Stand-in H", "sm_90a", (13, 9)),)


@pytest.mark.parametrize(
    "case",
    [
        attention(precision="fp8", mask=("bool", (47,))),
        pair(rope(heads=1, dim=64, text=1)),
        rope(text=1, weights="fp32"),
        merge("fp32", heads=1, partial=1),
    ],
    ids=case_id,
)
def test_a_right_kernel_passes_in_another_process(case, caplog):
    assert first(case) == plan(case.op, case.specs, Target.of("sm_90a"))[0].name
    assert (caplog.text, stand_in.launches) == ("", [])


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("wrong", "misrounded of q is nan"),
        ("crash", "CUDA_ERROR_ILLEGAL_ADDRESS"),
        ("trap", "CUDA_ERROR_LAUNCH_FAILED"),
        ("hang", "still running after 90 s"),
    ],
)
def test_a_failure_gives_the_next_variant_and_a_warning_each_time(monkeypatch, caplog, fault, reason):
    monkeypatch.setenv("STAND_IN_FAULTS", f"{fault}:t128")
    assert first(rope()).endswith("t64")
    monkeypatch.setattr(selfcheck, "_check", lambda *_: pytest.fail("both verdicts are on disk"))
    selfcheck._verdicts.clear()
    assert first(rope()).endswith("t64")
    assert [reason in message for message in caplog.messages] == [True, True]


def test_a_failure_of_the_persistent_kernel_gives_the_one_without_tensor_maps(monkeypatch, caplog):
    monkeypatch.setenv("STAND_IN_FAULTS", "wrong:tma")
    assert first(attention(deterministic=1)).startswith("attention_wgmma_bf16")
    assert "attention_tma_bf16" in caplog.text


def test_a_failure_of_the_hopper_backward_kernel_gives_the_one_on_mma_sync(monkeypatch, caplog):
    monkeypatch.setenv("STAND_IN_FAULTS", "wrong:backward_wgmma")
    assert first(Case(*backward_node(attention(deterministic=1)))).startswith("attention_backward_mma_bf16")
    assert "attention_backward_wgmma_bf16" in caplog.text


@pytest.mark.parametrize("keys", [0, 130])
def test_cupy_gets_tensor_maps_and_a_grid_from_the_driver(monkeypatch, keys):
    case, cupy = attention(heads=5, keys=keys), InterpretedCuPy(monkeypatch, driver=True)
    inputs, variant = case.inputs(), plan(case.op, case.specs, Target.of("sm_90a"))[0]
    cupy.tensors = inputs + (outputs := nan_outputs(case.op, inputs))
    addresses = [[tensor.data_ptr() for tensor in side] for side in (inputs, outputs)]
    launcher.launch(variant, variant.launch([tensor.shape for tensor in inputs]), *addresses, 0, 0)
    assert_correct(case.op, inputs, outputs)
    assert launcher._resident_blocks(variant, 0) == stand_in.SM_COUNT


def test_another_gpu_model_or_driver_is_checked_afresh(monkeypatch):
    assert first(rope()).endswith("t128")
    monkeypatch.setenv("STAND_IN_FAULTS", "wrong:t128")
    for other in (device.Gpu(0, "Other", "sm_90a", (13, 9)), device.Gpu(0, "Stand-in H", "sm_90a", (13, 8))):
        assert first(rope(), other).endswith("t64")


def test_it_stops_if_no_variant_keeps_the_promise(monkeypatch):
    monkeypatch.setenv("STAND_IN_FAULTS", "crash:exact")
    with pytest.raises(TrtAttnError, match="No FlashAttention kernel that keeps the requested promises"):
        first(attention(precision="fp32"))


@pytest.mark.parametrize("python", [sys.executable, ""], ids=["exclusive GPU", "embedded Python"])
def test_without_a_second_process_the_check_runs_in_this_one(monkeypatch, python):
    monkeypatch.setattr(sys, "executable", python)
    monkeypatch.setenv("STAND_IN_FAULTS", f"exclusive:{os.getpid()}")
    assert first(rope()).endswith("t128")
    assert len(stand_in.launches) == 1
    assert not stand_in.allocations
    stand_in.launches.clear()


def test_a_trap_in_this_process_stops_it_and_the_next_one_uses_another_kernel(monkeypatch, caplog):
    monkeypatch.setattr(sys, "executable", "")
    monkeypatch.setenv("STAND_IN_FAULTS", "trap:t128")
    with pytest.raises(TrtAttnError, match="t128 hung or faulted in its self-check .* Start it again"):
        first(rope())
    with pytest.raises(TrtAttnError, match="Cannot use Stand-in H"):  # No other kernel takes the blame.
        first(rope())
    stand_in.restart()
    selfcheck._verdicts.clear()
    assert first(rope()).endswith("t64")
    assert [name[-4:] for name, _ in stand_in.launches] == ["t128", "_t64"]
    assert "CUDA_ERROR_LAUNCH_FAILED" in caplog.text


def test_tensor_maps_are_aligned_to_64_bytes():
    """The stand-in refuses any other, as the driver may."""
    maps = [trial.encode_tensor_map(4096, 2, (64, rows), (128,), (64, 8), 128, 0) for rows in range(16)]
    assert {ctypes.addressof(encoded) % 64 for encoded in maps} == {0}


@pytest.mark.parametrize("fault", ["exclusive:0", "full:"])
def test_a_gpu_that_cannot_be_used_is_no_verdict_on_the_kernel(monkeypatch, fault):
    monkeypatch.setenv("STAND_IN_FAULTS", fault)
    with pytest.raises(TrtAttnError, match="Cannot use Stand-in H"):
        first(rope())
    monkeypatch.delenv("STAND_IN_FAULTS")
    assert first(rope()).endswith("t128")


def test_doctor_checks_again_and_names_what_fails(monkeypatch):
    monkeypatch.setattr(catalogue, "flux_nodes", lambda target: [(rope().op, rope().specs)])
    monkeypatch.setattr(doctor, "_one_op", lambda *_: "")
    assert doctor.doctor().findings[-1].detail == "all 3 variants pass their self-check"
    monkeypatch.setenv("STAND_IN_FAULTS", "wrong:t256")
    report = doctor.doctor()
    assert not report.passed
    assert report.findings[-1].detail.split(":")[0].endswith("t256")
