"""A module that is exported from several examples, or whose call updates a cache."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import trt_attn
from tests.runtime.stand_ins import Cuda, pretend_tensorrt
from trt_attn import TrtAttnError
from trt_attn.comparison.polygraphy_runner import BundleRunner
from trt_attn.exporter.component.calls import Sample, by_kind, dynamic_axes, traceable, varying_integers
from trt_attn.formats.bundle import GRAPHS, WEIGHTS, Bundle
from trt_attn.formats.routes import leaves, plain, restored

pytestmark = pytest.mark.slow


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.common, self.gate = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x, mask=None, flip=False):
        out = self.common(x) if mask is None else self.gate(self.common(x)) * mask[:, None]
        return -out if flip else out


EXAMPLES = [{"x": randn(3, 64)}, {"x": randn(4, 64), "mask": None}, {"x": randn(6, 64), "mask": randn(6)}]


def export_gated(folder):
    return trt_attn.export(Gated().eval(), EXAMPLES[0], folder, more_examples=EXAMPLES[1:])


@pytest.fixture(scope="module")
def gated(tmp_path_factory):
    return export_gated(tmp_path_factory.mktemp("gated") / "bundle")


def test_each_kind_of_call_is_served_at_other_sizes(gated):
    loaded = trt_attn.load(gated, backend="ort-cpu")
    for call in ((randn(9, 64),), (randn(1, 64), None, False), (randn(11, 64), randn(11))):
        torch.testing.assert_close(loaded(*call), Gated()(*call))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"flip": True}, "cannot honour flip: it is True, but was False"),
        ({"mask": randn(5), "flip": True}, "cannot honour flip: it is True, but was False"),
        ({"mask": randn(4)}, "mask has batch = 4, but x has 5"),
        ({"scale": 2}, "cannot honour scale"),
    ],
)
def test_a_call_that_the_export_did_not_see_is_refused_by_name(gated, call, message):
    with pytest.raises(TrtAttnError, match=message):
        trt_attn.load(gated, backend="ort-cpu")(randn(5, 64), **call)


def test_the_weights_are_stored_once_and_each_graph_is_a_bundle(gated):
    graphs = Bundle.open(gated).graphs()
    assert len(graphs) == 2 and (graphs[1].path / WEIGHTS).resolve() == (gated / WEIGHTS).resolve()
    matrix = 64 * 64 * 4
    assert 2 * matrix <= (gated / WEIGHTS).stat().st_size < 3 * matrix
    for graph in graphs:
        graph.verify()
        assert trt_attn.compare(graph.path, source=Gated().eval(), backend="ort-cpu").passed


def test_what_needs_a_single_graph_refuses_it(gated, tmp_path):
    with pytest.raises(TrtAttnError, match="Triton needs a single graph, but .* 2 kinds of call of Gated"):
        trt_attn.deploy(gated, tmp_path / "repository")
    with pytest.raises(TrtAttnError, match="The Polygraphy runner needs a single graph"):
        BundleRunner(str(gated), "ort-cpu", None)


def test_a_copy_that_follows_links_runs_on_tensorrt_too(gated, tmp_path, monkeypatch):
    folder = shutil.copytree(gated, tmp_path / "copy")
    pretend_tensorrt(monkeypatch, Cuda(monkeypatch))
    trt_attn.build(folder, batch="1..8")
    call = randn(7, 64), randn(7)
    torch.testing.assert_close(trt_attn.load(folder, backend="tensorrt")(*call), Gated()(*call))


def test_a_new_export_keeps_the_engines_of_unchanged_graphs_and_drops_old_graphs(gated, tmp_path):
    folder = shutil.copytree(gated, tmp_path / "copy", symlinks=True)
    (engine := folder / GRAPHS / "1" / "tensorrt-0.engine").touch()
    export_gated(folder)
    assert engine.exists()
    trt_attn.export(Gated().eval(), randn(3, 64), folder)
    assert not (folder / GRAPHS).exists()


class Summing(nn.Module):
    """It keeps a total in a list, and the start of its input in an object."""

    def forward(self, x, cache, store, length):
        cache[0] = x if isinstance(cache[0], str) else cache[0] + x
        store.start = x[:length]
        return cache[0] * 2


def test_a_call_updates_its_list_and_its_object_and_an_integer_can_be_a_size(tmp_path):
    def call(rows, length, total="empty"):
        return randn(rows, 4), [total, None], SimpleNamespace(start=None), length

    examples = [call(7, 3), call(5, 2, randn(5, 4)), call(7, 3, randn(7, 4))]
    loaded = trt_attn.load(trt_attn.export(Summing(), call(5, 2), tmp_path / "bundle", more_examples=examples))
    x, cache, _, _ = call(9, 6)
    for count in (1, 2, 3):
        torch.testing.assert_close(loaded(x, cache, store := SimpleNamespace(start=None), 6), 2 * count * x)
        torch.testing.assert_close((cache, store.start), ([count * x, None], x[:6]))


def test_an_integer_that_chooses_a_path_gets_a_graph_for_each_value(tmp_path):
    class Power(nn.Module):
        def forward(self, x, mode):
            return x * x if mode == 2 else x + 1

    out = trt_attn.export(Power(), (randn(3), 2), tmp_path / "bundle", more_examples=[(randn(4), 3)])
    loaded, x = trt_attn.load(out), randn(6)
    torch.testing.assert_close((loaded(x, 2), loaded(x, 3)), (x * x, x + 1))


def test_another_module_that_branches_on_values_is_still_refused(tmp_path):
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([Gated()])

        def forward(self, x):
            return self.blocks[0](x) if x.sum() > 0 else x

    with pytest.raises(TrtAttnError, match="branches on a tensor's values"):
        trt_attn.export(Branching().eval(), randn(3, 64), tmp_path / "bundle", more_examples=[randn(4, 64)])
    with pytest.raises(TrtAttnError, match="more_examples is a Tensor, expected a list"):
        trt_attn.export(Gated(), randn(3, 64), tmp_path / "bundle", more_examples=randn(4, 64))
    with pytest.raises(TrtAttnError, match="dynamic_shapes has y, but the example has only: x"):
        trt_attn.export(Gated(), randn(3, 64), tmp_path / "bundle", more_examples=EXAMPLES, dynamic_shapes={"y": ["a"]})
    assert not list(tmp_path.iterdir())


def samples(*calls):
    return [Sample.of({name: torch.empty(shape) for name, shape in call.items()}) for call in calls]


def test_axes_that_agree_share_a_name_except_within_one_tensor():
    both = samples({"x": (2, 3, 8, 8), "y": (2, 8)}, {"x": (4, 3, 16, 16), "y": (4, 16)})
    names = {("x", 0): "batch", ("x", 2): "x_2", ("x", 3): "x_3", ("y", 0): "batch", ("y", 1): "x_2"}
    assert dynamic_axes(both, both, {}) == names


def test_a_size_that_follows_from_a_size_of_1_is_fixed_with_it():
    both = samples({"x": (1, 5), "times": (2,)}, {"x": (3, 9), "times": (4,)})
    assert traceable(dynamic_axes(both, both, {}), both[0], both) == [("x", 1)]


def test_a_cache_of_one_frame_is_a_kind_of_its_own_and_a_flag_is_no_size():
    calls = [{"cache": [torch.empty(2, frames, side)]} for frames in (1, 2) for side in (4, 6)]
    assert [len(kind) for kind in by_kind([*map(Sample.of, calls)])] == [2, 2]
    assert varying_integers([{"x": torch.empty(3), "mode": mode} for mode in (2, 3)]) == []


LEAVES = st.none() | st.integers(0, 5) | st.text(max_size=2) | st.integers(1, 3).map(torch.ones) | st.slices(4)
NESTED = st.recursive(LEAVES, lambda items: st.lists(items) | st.tuples(items) | st.dictionaries(st.just("a"), items))


@given(NESTED)
def test_arguments_are_restored_from_their_tensors(value):
    arguments = {"value": value, "table": torch.polar(torch.ones(2), torch.arange(2.0))}
    sample = Sample.of(arguments, list(leaves(plain(arguments))))
    assert repr(restored(arguments, sample.tensors)) == repr(arguments)
