"""The graphs of one model hold one copy of their weights in memory, and use a cache where it is."""

import gc
import shutil
import weakref
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import trt_attn
from tests.runtime.stand_ins import Cuda, pretend_tensorrt
from trt_attn import TrtAttnError
from trt_attn.backends import gpu_needs
from trt_attn.backends.ort import OrtCpu
from trt_attn.backends.shared_weights import shared_weights
from trt_attn.backends.tensorrt import gemm_types, timing_cache
from trt_attn.exporter.checkpoint.component import open_component
from trt_attn.exporter.component import write_component
from trt_attn.formats import engines
from trt_attn.formats.bundle import Bundle

pytestmark = pytest.mark.slow

WIDTH = 256


class Remembering(nn.Module):
    """Its first kind of call stores a product, and its second adds that."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def _fix_state_dict_keys_on_load(self, tensors):
        return tensors

    def forward(self, x, store):
        y = self.first(x)
        if store.kept is None:
            store.kept = y
            return self.second(y)
        return self.second(y + store.kept)


def two_steps(model, batch=3, dtype=torch.bfloat16):
    x, store = torch.randn(batch, 5, WIDTH, generator=torch.Generator().manual_seed(0)), SimpleNamespace(kept=None)
    with torch.no_grad():
        return [model(x.to(dtype), store), model(-2 * x.to(dtype), store)], store


def export(folder, quantize=None):
    model = Remembering().bfloat16().eval()
    (source := folder / "source").mkdir()
    save_file(model.state_dict(), source / "model.safetensors")
    (source / "config.json").write_text("{}")
    inputs = [torch.randn(batch, 5, WIDTH).bfloat16() for batch in (2, 3)]
    calls = [((x, SimpleNamespace(kept=kept)), {}) for x in inputs for kept in (None, -x)]
    (bundle := folder / "bundle").mkdir()
    write_component(model, {"": calls}, bundle, weights=open_component(source, None, model, {}), quantize=quantize)
    return bundle


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return export(tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    return export(tmp_path_factory.mktemp("quantized"), "first=fp8,second=nvfp4")


def runners_of(loaded):
    return [graph.step.runner for graph in loaded._graphs.graphs]


@pytest.mark.parametrize("name", ["plain", "quantized"])
def test_sessions_share_each_matrix_and_compute_what_they_would_alone(name, request, tmp_path, monkeypatch):
    folder = shutil.copytree(request.getfixturevalue(name), tmp_path / "copy")  # Its links become files.
    loaded = trt_attn.load(folder, backend="ort-cpu")
    first, second = ({x.data_ptr() for x in runner._held.values()} for runner in runners_of(loaded))
    assert first == second and len(first) == {"plain": 2, "quantized": 4}[name]  # NVFP4 has a branch.
    monkeypatch.setattr(OrtCpu, "open", lambda self, model, threads=0: self.open_piece(model, {}))
    alone = trt_attn.load(folder, backend="ort-cpu")
    torch.testing.assert_close(two_steps(loaded)[0], two_steps(alone)[0], atol=2e-3, rtol=1e-2)


def test_the_plan_counts_them_once(plain):
    matrices = 2 * WIDTH * WIDTH * 2
    assert matrices < gpu_needs.stored_bytes(Bundle.open(plain)) < 1.05 * matrices


def test_engines_read_one_copy_and_leave_the_cache_where_it_is(plain, tmp_path, monkeypatch):
    folder = shutil.copytree(plain, tmp_path / "bundle", symlinks=True)
    monkeypatch.setattr(timing_cache, "path_for", lambda toolchain: tmp_path / "timings")
    world = pretend_tensorrt(monkeypatch, Cuda(monkeypatch))
    with pytest.raises(TrtAttnError, match="share their weights, which TensorRT cannot stream"):
        trt_attn.build(folder, range="batch=1..4", weight_streaming=True)
    trt_attn.build(folder, range="batch=1..4")
    world.weight_addresses.clear()
    loaded = trt_attn.load(folder, backend="tensorrt")
    writer, reader = runners_of(loaded)
    assert len(world.weight_addresses) == 2 and writer._workspace is reader._workspace

    outputs, store = two_steps(loaded)
    torch.testing.assert_close(outputs, two_steps(Remembering().bfloat16())[0], atol=0.02, rtol=0.02)
    assert all(store.kept.data_ptr() in runner._addresses for runner in (writer, reader))
    before = store.kept.clone()
    assert two_steps(loaded, batch=2)[1].kept is not store.kept and torch.equal(store.kept, before)
    kept = weakref.ref(store.kept)
    del store
    gc.collect()
    assert kept() is None


def test_the_real_builder_stores_none_of_them_and_keeps_the_formats(quantized, tmp_path, caplog):
    folder = shutil.copytree(quantized, tmp_path / "bundle", symlinks=True)
    with caplog.at_level("INFO", "trt_attn"):
        trt_attn.build(folder, range="batch=1..4", arch="sm_120")
    assert caplog.text.count("shown to run as exported: 1 in fp8 and 1 in nvfp4") == 2
    for graph in Bundle.open(folder).graphs():
        (engine,) = engines.stored(graph)
        codes = (tensor for name, (_, tensor) in shared_weights(graph).items() if name == "first.codes")
        with (graph.path / "model.onnx.data").open("rb") as file:
            file.seek(next(codes).offset)
            assert file.read(64) not in engine.read_bytes()


def test_a_weight_among_a_kernels_inputs_does_not_prove_its_format():
    kernel = gemm_types.Kernel("gemm", ["BFloat16", "FP8"], [])
    assert gemm_types.judge("fp8", [gemm_types._without_weight(kernel, "fp8")], None) is gemm_types.Verdict.WIDE
