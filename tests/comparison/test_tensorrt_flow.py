"""`compare --backend tensorrt` with no GPU: ONNX Runtime stands in for the engines that it asks for."""

from types import SimpleNamespace

import onnx_ir as ir
import pytest

import trt_attn
from tests.comparison import faults
from tests.comparison.faults import ATTN
from trt_attn import TrtAttnError
from trt_attn.comparison import backends
from trt_attn.formats import engines
from trt_attn.formats.bundle import Bundle
from trt_attn.plugins.ort import session

BOUNDS = {"batch": [1, 1, 2], "image_tokens": [4, 12, 12], "text_tokens": [1, 8, 8]}


class Engine(backends.OrtRunner):
    """Like TensorRT, it takes only the shapes that it was built for, and reuses its output buffers."""

    def __init__(self, model, folder, profile):
        super().__init__(session.create_session(model, folder), "tensorrt")
        self.profile, self.buffers = profile, {}

    def infer_impl(self, feed_dict):
        assert all([list(x.shape)] * 3 == self.profile[name] for name, x in feed_dict.items() if self.profile)
        outputs = super().infer_impl(feed_dict)
        return {name: self.buffers.setdefault((name, x.shape), x).copy_(x) for name, x in outputs.items()}


@pytest.fixture
def built(variant, monkeypatch):
    def build(plant=lambda bundle: None):
        folder, _ = variant("promised")
        plant(folder)
        bundle, identity = Bundle.open(folder), {"gpu": "stand-in"}
        config = {
            "builder": "TensorRT",
            "version": "11",
            "model": bundle.digest(),
            "trt_attn": "0.1.0",
            "kernels": None,
        }
        config |= {"attention": "plugin", "launcher": "aot", "weight_streaming": False, "bounds": BOUNDS}
        engines.save(bundle, (folder / "model.onnx").read_bytes(), engines.BuildConfig(**config | identity))

        def load(self, engine, streaming=False):
            model, profile = (ir.load(folder / "model.onnx"), {}) if isinstance(engine, bytes) else engine
            return Engine(model, folder, profile)

        trt = SimpleNamespace(Runtime=lambda logger: None)
        for name, stand_in in {
            "full_tensorrt": lambda *_: SimpleNamespace(identity=lambda: identity, trt=trt),
            "logger_for": lambda trt: None,
            "_show_cuda_runtime_to_polygraphy": lambda: None,
            "prepare": lambda *_, **__: None,
            "build_engine": lambda piece, folder, toolchain, profile, timings: (piece, profile),
        }.items():
            monkeypatch.setattr(backends, name, stand_in)
        monkeypatch.setattr(backends.TensorRT, "_runner", load)
        return folder

    return build


def test_it_stays_within_the_engines_profile(built):
    report = trt_attn.compare(folder := built(), backend="tensorrt")
    assert (report.passed, report.complete, report.size) == (True, True, "64x48")
    assert list(report.whole_graph_repeats) == ["on a rerun", "in a batch of 2"]
    with pytest.raises(TrtAttnError, match="does not cover 512x512"):
        trt_attn.compare(folder, backend="tensorrt", size=512)
    with pytest.raises(TrtAttnError, match="does not cover a batch of 3"):
        trt_attn.compare(folder, backend="tensorrt", batch=3)


def test_it_names_a_fault(built):
    assert trt_attn.compare(built(faults.swap_inputs((1, 2))), backend="tensorrt").first_failure == ATTN


def test_an_engine_of_another_graph_is_not_used(built):
    faults.swap_inputs((1, 2))(folder := built())
    with pytest.raises(TrtAttnError, match="no engine for this model"):
        trt_attn.compare(folder, backend="tensorrt")
