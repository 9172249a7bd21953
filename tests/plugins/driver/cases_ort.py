"""The C++ library's CUDA launcher, under ONNX Runtime's real CUDA provider."""

import pytest

from tests.cases import assert_correct, attention, rope, sparse
from tests.plugins.cuda.interpreted import interpret, variants
from tests.plugins.driver import stand_in
from tests.plugins.driver.ort_on_cuda import STREAM, open_session, run, stored_model
from trt_attn.ops.contract import Spec
from trt_attn.ops.nodes import single_node_model
from trt_attn.plugins.cuda import selfcheck
from trt_attn.plugins.ort import cuda_kernels


@pytest.fixture(autouse=True)
def _no_launches():
    stand_in.launches.clear()


def test_one_stored_plan_serves_every_size_on_orts_stream_after_one_self_check(tmp_path):
    qkv = [Spec("bf16", ("batch", name, 1, 64)) for name in ("queries", "keys", "keys")]
    cases = [
        attention(batch=b, queries=q, keys=k, precision="fp8", mask=("bool", (q, k)))
        for b, q, k in ((2, 5, 130), (1, 129, 3))
    ]
    model = stored_model(cases[0], tmp_path, [*qkv, Spec("bool", ("queries", "keys"))])
    created = open_session(model, tmp_path)
    for case in cases:
        assert_correct(case.op, case.inputs(), run(created, case))
    assert [(name.split("_")[0], stream) for name, stream in stand_in.launches] == [
        (name, stream) for stream in (0, STREAM, STREAM) for name in ("key", "quantize", "attention")
    ]
    assert not stand_in.allocations


def test_deterministic_bits_are_the_embedded_kernels_with_a_key_mask_and_more_tiles_than_blocks(tmp_path):
    case = attention(batch=5, keys=150, deterministic=1, mask=("bool", (5, 1, 1, 150)))
    (out,) = run(open_session(stored_model(case, tmp_path), tmp_path), case)
    assert "tma" in stand_in.launches[-1][0]
    embedded = variants(case.op, case.inputs(), "sm_90a", embedded=True)[0]
    assert out.equal(interpret(case.op, case.inputs(), embedded)[0])


def test_sparse_int8_attention_passes_its_self_check_and_reads_its_sparsity_at_each_run(tmp_path):
    cases = [
        sparse(attention(queries=5, keys=700, precision="int8", mask=("bool", (700,))), share) for share in (0, 0.5)
    ]
    created = open_session(stored_model(cases[0], tmp_path), tmp_path)
    for case in cases:
        assert_correct(case.op, case.inputs(), run(created, case))
    assert [name.split("_")[0] for name, _ in stand_in.launches] == ["key", "choose", "quantize", "attention"] * 3


def test_a_node_that_leaves_out_defaults_finds_its_kernel(tmp_path):
    case = rope(text=2)
    model = stored_model(case, tmp_path)
    for name in set(model.graph[0].attributes) - {"num_heads", "head_dim"}:
        del model.graph[0].attributes[name]
    assert_correct(case.op, case.inputs(), run(open_session(model, tmp_path), case))


@pytest.mark.parametrize("fault", ["wrong", "crash"])
def test_a_failed_self_check_gives_the_next_variant_and_a_warning(tmp_path, monkeypatch, capfd, fault):
    monkeypatch.setenv("STAND_IN_FAULTS", f"{fault}:t128")
    case = rope()
    assert_correct(case.op, case.inputs(), run(open_session(stored_model(case, tmp_path), tmp_path), case))
    assert stand_in.launches[-1][0].endswith("t64")
    assert "self-check failed for" in capfd.readouterr().err


def test_a_trap_stops_the_process_and_the_next_one_uses_another_kernel(tmp_path, monkeypatch, capfd, request):
    request.addfinalizer(selfcheck.forget_verdicts)
    request.addfinalizer(stand_in.restart)
    monkeypatch.setenv("STAND_IN_FAULTS", "trap:t128")
    model = stored_model(case := rope(), tmp_path)
    with pytest.raises(Exception, match="t128 hung or faulted in its self-check .* start it again, and that kernel"):
        run(open_session(model, tmp_path), case)
    with pytest.raises(Exception, match="an earlier CUDA error"):  # No other kernel takes the blame.
        run(open_session(model, tmp_path), case)
    stand_in.restart()
    assert_correct(case.op, case.inputs(), run(open_session(model, tmp_path), case))
    assert [name[-4:] for name, _ in stand_in.launches] == ["t128", "_t64", "_t64"]
    assert "in an earlier run" in capfd.readouterr().err

    selfcheck.forget_verdicts()  # as doctor does
    monkeypatch.delenv("STAND_IN_FAULTS")
    run(open_session(model, tmp_path), case)
    assert stand_in.launches[-1][0].endswith("t128")


def test_the_self_check_crowds_a_persistent_grid_as_pythons_does(tmp_path):
    case = attention()
    cuda_kernels.store((model := single_node_model(case.op, case.specs)).graph, tmp_path, "sm_90")
    assert_correct(case.op, case.inputs(), run(open_session(model, tmp_path), case))
    sample = case.op.sample_inputs(case.specs)
    variant = variants(case.op, sample, "sm_90a")[0]
    assert [name for name, _ in stand_in.launches] == [variant.name] * 2
    assert stand_in.grids[-2] == selfcheck.crowded_grid(variant, variant.launch([x.shape for x in sample]).blocks)


def test_it_stops_if_no_variant_passes(tmp_path, monkeypatch):
    monkeypatch.setenv("STAND_IN_FAULTS", "wrong:rope")
    with pytest.raises(Exception, match="no kernel in .* passes its self-check"):
        run(open_session(stored_model(rope(), tmp_path), tmp_path), rope())


@pytest.mark.parametrize("other", [rope(eps=1e-5), rope(extra=8), rope("fp16"), rope(weights="fp32")])
def test_a_node_without_a_stored_kernel_says_how_to_store_one(tmp_path, other):
    stored_model(rope(), tmp_path)
    with pytest.raises(
        Exception, match="has no sm_90a kernel for this node.*trt-attn kernels --bundle DIR --arch sm_90a"
    ):
        run(open_session(single_node_model(other.op, other.specs), tmp_path), other)


def test_the_default_folder_is_beside_the_library():
    with pytest.raises(Exception, match="ort/kernels has no sm_90a kernel"):
        run(open_session(single_node_model(rope().op, rope().specs), None), rope())


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("*.launch", lambda data: data[:-5], "is damaged"),
        ("*.launch", lambda data: data.replace(b"launch 1", b"launch 2"), "from another version"),
        ("*.launch", lambda data: data.replace(b"input 16", b"input x"), "is damaged"),
        ("*.cubin", lambda data: data[:-100], "cut short"),
    ],
)
def test_damaged_files_give_errors(tmp_path, pattern, damage, message):
    model = stored_model(rope(), tmp_path)
    for path in tmp_path.rglob(pattern):
        path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(Exception, match=message):
        run(open_session(model, tmp_path), rope())
