"""Code that PyTorch's own tracer or conversion to ONNX gets wrong, and what a trace must leave behind."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import trt_attn
from trt_attn import TrtAttnError
from trt_attn.exporter import trace
from trt_attn.exporter.module import sizes
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.module_call import ModuleCall, with_repeats

pytestmark = pytest.mark.slow

AXES = {"x": {0: "rows", 1: "columns"}}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def awkward(x):
    rows, columns = x.shape
    first, rest = torch.complex(x, -x)[..., None].expand(-1, -1, 3).split_with_sizes([1, 2], -1)
    return (
        torch.stack([x, x], -1).squeeze(2),
        x.repeat_interleave(rows, dim=1),
        torch.view_as_real(torch.cat([rest, first * first], -1).flatten(1)),
        (x > 0).masked_fill(x > 1, False),
        x * torch.linspace(1, rows, columns),
        x if torch.all(torch.zeros(rows)[:, None] == 0) else -x,
    )


def test_awkward_ops_are_right_at_any_size_with_one_trace(tmp_path, monkeypatch):
    monkeypatch.delattr(sizes._Probe, "guards_at")  # Nothing branches on a size of 1.
    loaded = trt_attn.load(trt_attn.export(Function(awkward), torch.randn(4, 6), tmp_path / "out", dynamic_shapes=AXES))
    for shape in ((3, 9), (1, 5), (7, 1)):
        torch.testing.assert_close(loaded(x := torch.randn(shape)), awkward(x))


def test_a_fill_by_mask_needs_no_op_that_tensorrt_rtx_lacks(tmp_path):
    def function(x):
        ids, rows, columns = x.long(), torch.stack([x, -x], -1), x.clone()
        ids[ids == 0] = 7
        rows[x > 0] = torch.tensor([2.0, 3.0])
        columns[1:][:, x[0] > 0] = 5.0  # through a view
        return ids, rows, columns, x.index_put([x < 0], x.max())

    bundle = trt_attn.export(Function(function), torch.randn(4, 6), tmp_path / "out", dynamic_shapes=AXES)
    assert "NonZero" not in {node.op_type for node in Bundle.open(bundle).shared_model.graph}
    x = torch.randn(3, 9, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(trt_attn.load(bundle)(x), function(x))


def test_a_write_into_a_view_of_a_complex_tensor_is_not_lost():
    def function(x):
        table = torch.complex(x, x)
        torch.view_as_real(table[:2]).mul_(2)
        return torch.view_as_real(table)

    assert trace.respell_ops(trace.export_program(Function(function), ((torch.randn(4, 6),), {}), None)) == 0


def test_zeros_that_were_written_to_are_not_known(tmp_path):
    def function(x):
        mask = torch.zeros(4)
        view = mask[:, None]
        mask[0] = x.sum()
        return x if torch.all(view == 0) else -x

    with pytest.raises(TrtAttnError, match="branches on a tensor's values"):
        trt_attn.export(Function(function), torch.randn(4, 6), tmp_path / "out")


def test_a_graph_with_shapes_that_do_not_fit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(trace, "respell_ops", lambda _: 0)
    module = Function(lambda x: torch.stack([x, x], -1).squeeze(2) + 1)
    with pytest.raises(TrtAttnError, match="translation to ONNX is not valid"):
        trt_attn.export(module, torch.randn(4, 6), tmp_path / "out", dynamic_shapes=AXES)


def test_a_size_that_is_the_product_of_others_varies_with_them(tmp_path):
    class Product(nn.Module):
        def forward(self, x, table):
            return x[:, ::2].flatten() * table

    axes = AXES | {"table": {0: "length"}}
    out = trt_attn.export(Product(), (torch.randn(4, 6), torch.randn(12)), tmp_path / "out", dynamic_shapes=axes)
    inputs = torch.randn(7, 10), torch.randn(35)
    torch.testing.assert_close(trt_attn.load(out)(*inputs), Product()(*inputs))


def test_guards_that_only_choose_a_layout_or_a_kernel_are_dropped(tmp_path):
    module = nn.Sequential(nn.Conv2d(4, 4, 1), nn.Flatten(2), Function(lambda x: x.mT.contiguous().flatten(0, 1)))
    axes = ({0: "batch", 2: "height", 3: "width"},)
    out = trt_attn.export(module.eval(), torch.randn(3, 4, 5, 6), tmp_path / "out", dynamic_shapes=axes)
    assert Bundle.open(out).manifest.source.guards == []


def test_a_helpers_cache_keeps_no_tensor_of_the_trace():
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.rope = SimpleNamespace(tables=[])

        def forward(self, x):
            if not self.rope.tables:
                self.rope.tables.append(torch.arange(6))
            return x * self.rope.tables[0]

    trace.export_program(module := Cached(), ((torch.randn(6),), {}), None)
    assert module(torch.ones(6)).tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("repeats", ["pairs", "halves"])
def test_a_table_that_does_not_repeat_as_at_the_export_is_refused(repeats):
    call = ModuleCall.flat(["cos"], ["out"]).model_copy(update={"repeated": {"cos": repeats}})
    table = with_repeats(torch.rand(5, 8), repeats)
    assert call.feed([table], {})["cos"] is table
    table[4, 7] += 1e-6
    with pytest.raises(TrtAttnError, match=f"cos: its columns do not repeat in {repeats}"):
        call.feed([table], {})
