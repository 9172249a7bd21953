"""A module's bundle gives PyTorch's result at every size that it accepts."""

import itertools
import json
import shutil

import pytest
import sympy
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._sympy import functions

import trt_attn
from tests.runtime.stand_ins import Cuda, pretend_tensorrt
from tests.runtime.test_modules import Calling, randn
from trt_attn import TrtAttnError
from trt_attn.exporter.trace import guards
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.guards import Guard

pytestmark = pytest.mark.slow


AXES = {"x": {0: "rows", 1: "columns"}}
TABLE = randn(2, 12)


def exported(function, folder, example=None, axes=AXES):
    module = Calling(lambda x, _: function(x)).eval()
    return trt_attn.export(module, randn(4, 6) if example is None else example, folder, dynamic_shapes=axes)


@pytest.mark.parametrize(
    ("function", "accepted"),
    [
        (lambda x: x / 2 if x.shape[0] > 10 else -x, lambda rows, columns: rows <= 10),
        (lambda x: x if x.shape[0] == 1 else x - x.mean(0), lambda rows, columns: rows > 1),
        (lambda x: x if x.shape[0] == 1 and x.shape[1] == 1 else -x, lambda rows, columns: rows * columns > 1),
        (lambda x: x if x.shape[0] == 1 and x.shape[1] > 10 else -x, lambda rows, columns: rows > 1 or columns <= 10),
        (lambda x: x if x.numel() % 2 else -x, lambda rows, columns: rows * columns % 2 == 0),
        # The tracer also assumes that the slice is not the whole table, which only changes its strides.
        (lambda x: x[:, None] + TABLE[:, : x.shape[1]], lambda rows, columns: columns <= 12),
    ],
    ids=["a large size", "1", "1 in both", "1 and a large size", "parity", "a slice"],
)
def test_each_size_is_right_or_refused(tmp_path, function, accepted):
    loaded = trt_attn.load(exported(function, tmp_path / "bundle", torch.zeros(4, 6)))
    for sizes in itertools.product(range(1, 15), repeat=2):
        if accepted(*sizes):
            torch.testing.assert_close(loaded(randn(*sizes)), function(randn(*sizes)))
        else:
            with pytest.raises(TrtAttnError, match="what the module does only where"):
                loaded(randn(*sizes))


def test_a_dims_limits_and_derived_dims_are_guards(tmp_path):
    class Halves(nn.Module):
        def forward(self, whole, half):
            return whole[::2] + half if half.shape[0] < 100 else half

    half = torch.export.Dim("half", max=8)
    dynamic = {"whole": {0: 2 * half}, "half": {0: half}}
    loaded = trt_attn.load(trt_attn.export(Halves(), (randn(8), randn(4)), tmp_path / "out", dynamic_shapes=dynamic))
    torch.testing.assert_close(loaded(randn(16), randn(8)), Halves()(randn(16), randn(8)))
    for sizes, guard in (((200, 100), "half <= 8"), ((2, 4), "== 2 . half")):
        with pytest.raises(TrtAttnError, match=guard):
            loaded(*map(randn, sizes))


def test_pooling_that_fixes_a_size_is_refused(tmp_path):
    with pytest.raises(TrtAttnError, match="only where rows is 8.*Take that axis out of dynamic_shapes"):
        exported(lambda x: F.interpolate(x[None, None], (4, 4), mode="area"), tmp_path / "bundle", randn(8, 8))
    assert not list(tmp_path.iterdir())


def test_a_size_that_the_tracer_does_not_see_is_caught_at_the_second_size(tmp_path):
    def function(x):
        return x / (4 if torch.compiler.is_exporting() else x.shape[0])

    with pytest.raises(TrtAttnError, match="at rows = 5, columns = 7, the graph's .* differs from PyTorch's by 0.25"):
        exported(function, tmp_path / "bundle")


def test_indices_that_do_not_fit_small_inputs_are_checked_on_larger_ones(tmp_path):
    order = torch.tensor([19, 3])
    loaded = trt_attn.load(exported(lambda x: x[order], tmp_path / "bundle", randn(20, 2), {"x": {0: "rows"}}))
    assert loaded(randn(30, 2)).equal(randn(30, 2)[order])
    with pytest.raises(TrtAttnError, match="ONNX Runtime could not run the graph.*indices are in range"):
        loaded(randn(10, 2))


def test_a_graph_that_cannot_be_checked_on_the_cpu_keeps_its_guards_and_refuses_1(tmp_path, caplog):
    out = exported(lambda x: x.tan() if x.shape[0] < 9 else x, tmp_path / "bundle", randn(4, 6).double())
    assert "cannot be checked at other sizes" in caplog.text
    assert [*map(str, Bundle.open(out).manifest.source.guards)] == ["rows < 9", "rows > 1", "columns > 1"]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded") / "bundle"
    return exported(lambda x: x if x.shape[0] % 2 else -x, folder, axes={"x": {0: "rows"}})


@pytest.fixture
def folder(shared, tmp_path):
    return shutil.copytree(shared, tmp_path / "bundle")


def test_build_compare_and_deploy_enforce_the_guards(folder, tmp_path, monkeypatch):
    with pytest.raises(TrtAttnError, match="The inputs have rows = 3, but .* only where rows % 2 == 0"):
        trt_attn.compare(folder, source=Calling(lambda x, _: x), inputs=randn(3, 6))
    with pytest.raises(TrtAttnError, match="cannot check"):
        trt_attn.deploy(folder, tmp_path / "repository", backend="onnxruntime")
    pretend_tensorrt(monkeypatch, Cuda(monkeypatch))
    for text, point in (("3..8", "smallest"), ("2..5..8", "tuned"), ("2..4..9", "largest")):
        with pytest.raises(TrtAttnError, match=f"The {point} shape has rows = [359], but .* rows % 2 == 0"):
            trt_attn.build(folder, range=f"rows={text}")
    trt_attn.build(folder, range="rows=2..8")
    with pytest.raises(TrtAttnError, match="rows % 2 == 0"):
        trt_attn.load(folder, backend="tensorrt")(randn(5, 6))
    with pytest.raises(TrtAttnError, match="cannot check"):
        trt_attn.deploy(folder, tmp_path / "repository", backend="tensorrt")
    trt_attn.build(folder, range="rows=4")
    assert trt_attn.deploy(folder, tmp_path / "repository", backend="tensorrt").is_dir()


def test_the_same_export_keeps_a_modules_engines(folder):
    (engine := folder / "tensorrt-0.engine").touch()
    exported(lambda x: x if x.shape[0] % 2 else -x, folder, axes={"x": {0: "rows"}})
    assert engine.exists() and b"test_module" not in (folder / "model.onnx").read_bytes()


@pytest.mark.parametrize(
    ("guard", "message"),
    [
        ("rows > 1", "source.guards.0 is 'rows > 1'"),
        ({"op": "eval", "args": ["rows"]}, "source.guards.0.op is 'eval'"),
        ({"op": "<", "args": ["height", 4]}, "source.guards.0 is 'height', expected one of: rows"),
    ],
)
def test_a_damaged_guard_is_named(folder, guard, message):
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["source"]["guards"] = [guard]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(TrtAttnError, match=message):
        Bundle.open(folder)


A, B = sympy.symbols("a b", integer=True, positive=True)
OPERATIONS = [sympy.Add, sympy.Mul, functions.Max, functions.Min]
OPERATIONS += [lambda x, y, op=op: op(x, y + 1) for op in (functions.FloorDiv, functions.Mod, functions.PythonMod)]
OPERATIONS += [lambda x, y: functions.CeilToInt(functions.IntTrueDiv(x, y + 1))]
TERMS = st.recursive(
    st.sampled_from([A, B, sympy.Integer(2), sympy.Integer(7)]),
    lambda terms: st.builds(lambda op, x, y: op(x, y), st.sampled_from(OPERATIONS), terms, terms),
    max_leaves=4,
)


@given(st.sampled_from([sympy.Eq, sympy.Ne, sympy.Lt, sympy.Ge]), TERMS, TERMS, st.integers(1, 40), st.integers(1, 40))
def test_a_stored_guard_holds_where_pytorchs_does(relation, left, right, a, b):
    stored = guards._converted(relation(left, right, evaluate=False), {A: "a", B: "b"})
    expected = relation(*(term.subs({A: a, B: b}) for term in (left, right)))
    assert Guard.model_validate_json(stored.model_dump_json()).holds({"a": a, "b": b}) == bool(expected)
