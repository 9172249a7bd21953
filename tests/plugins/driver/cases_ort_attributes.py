import pytest

from tests.cases import CHANGED_CASES, assert_change_arrives, attention, case_id
from tests.plugins.driver import stand_in
from tests.plugins.driver.ort_on_cuda import open_session, run, stored_model
from trt_attn.plugins.cuda.plan import plan
from trt_attn.plugins.ort import cuda_kernels


@pytest.fixture(scope="module")
def run_node(tmp_path_factory):
    """All nodes share one folder, so each must find its own file among the others'."""
    folder, sessions = tmp_path_factory.mktemp("kernels"), {}

    def run_node(case):
        if case not in sessions:
            sessions[case] = open_session(stored_model(case, folder), folder)
        return run(sessions[case], case)

    return run_node


@pytest.mark.parametrize(("case", "changed"), CHANGED_CASES, ids=case_id)
def test_each_attribute_reaches_the_kernel(run_node, monkeypatch, case, changed):
    monkeypatch.setattr(cuda_kernels, "plan", lambda *given: plan(*given)[:1])  # Only that one need be compiled.
    assert_change_arrives(run_node, case, changed)


@pytest.mark.parametrize(("flag", "fallback"), [(0, "128x64x2"), (1, "sliced")])
def test_deterministic_reaches_the_kernel(run_node, monkeypatch, flag, fallback):
    """The first two choices are the same either way."""
    monkeypatch.setenv("STAND_IN_FAULTS", "crash:128x128x")
    run_node(attention(dim=128, deterministic=flag))
    assert fallback in stand_in.launches[-1][0]
