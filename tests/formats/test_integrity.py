"""What is built, loaded or deployed is one whole bundle, as it was exported."""

import json
import shutil
from pkgutil import resolve_name

import pytest
import xxhash

import trt_attn
from tests.formats.edits import edit_json, forget_digests
from tests.runtime.stand_ins import Cuda, add_engine, pretend_tensorrt
from trt_attn import TrtAttnError, engine
from trt_attn.backends.tensorrt.builder import build_engine
from trt_attn.formats import digests
from trt_attn.formats.bundle import FILES, Bundle, replacing

pytestmark = pytest.mark.slow


READERS = {
    "build": lambda bundle: trt_attn.build(bundle, size=64, batch=1),
    "load": lambda bundle: trt_attn.load(bundle, backend="ort-cpu"),
    "deploy": lambda bundle: trt_attn.deploy(bundle, bundle.with_name("repo"), backend="python"),
    "deploy on ORT": lambda bundle: trt_attn.deploy(bundle, bundle.with_name("repo"), backend="onnxruntime"),
}


@pytest.fixture(autouse=True)
def _quick_builds(monkeypatch):
    monkeypatch.setattr(engine, "build_engine", lambda *_, **__: b"engine")


def flip_a_bit(file, position):
    content = bytearray(file.read_bytes())
    content[position] ^= 1
    file.write_bytes(content)


def assert_left_nothing(bundle):
    assert [each.name for each in bundle.parent.iterdir()] == ["bundle"]
    assert not list(bundle.glob("*.engine*"))


def test_export_records_the_digests_of_the_files(shared_bundle):
    graph, weights = (xxhash.xxh128_hexdigest((shared_bundle / name).read_bytes()) for name in FILES[:2])
    assert json.loads((shared_bundle / "manifest.json").read_text())["xxh128"] == {"graph": graph, "weights": weights}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("name", FILES[:2])
def test_one_wrong_bit_is_refused(bundle, reader, name):
    flip_a_bit(bundle / name, (bundle / name).read_bytes().index(b"trt-attn") if name == "model.onnx" else -1)
    with pytest.raises(TrtAttnError, match=f"{name} has changed since the export.* remove xxh128 from manifest.json"):
        READERS[reader](bundle)
    assert_left_nothing(bundle)


def test_an_edit_on_purpose_can_be_compared_and_then_deployed(bundle):
    flip_a_bit(bundle / "model.onnx.data", -2)
    report = trt_attn.compare(bundle, backend="ort-cpu", size=32)
    assert report.notes == ["model.onnx.data has changed since the export, so build, load and deploy refuse it."]
    forget_digests(bundle)
    deployed = READERS["deploy"](bundle) / "transformer/1/bundle/model.onnx.data"
    assert deployed.read_bytes() == (bundle / "model.onnx.data").read_bytes()


@pytest.mark.parametrize("backend", ["tensorrt", "python"])
def test_a_damaged_engine_does_not_deploy(bundle, tmp_path, backend):
    flip_a_bit(add_engine(bundle), 5)
    with pytest.raises(TrtAttnError, match="engine has changed since the build"):
        trt_attn.deploy(bundle, tmp_path / "repo", backend=backend)


def test_a_damaged_engine_does_not_load_and_is_built_again(bundle, monkeypatch):
    pretend_tensorrt(monkeypatch, Cuda(monkeypatch), bundle)
    monkeypatch.setattr("trt_attn.engine.build_engine", build_engine)  # Its engine must run, to be stored.
    options = {"size": 32, "batch": 1, "text_tokens": 2, "attention": "plugin", "launcher": "aot"}
    built = (engine := trt_attn.build(bundle, **options)).read_bytes()
    flip_a_bit(engine, 5)
    with pytest.raises(TrtAttnError, match="engine has changed since the build"):
        trt_attn.load(bundle, backend="tensorrt")
    assert trt_attn.build(bundle, **options).read_bytes() == built


def test_weights_that_have_a_digest_may_lie_in_any_store(bundle, tmp_path):
    (weights := bundle / "model.onnx.data").symlink_to(stored := weights.rename(tmp_path / "3f2a"))
    deployed = trt_attn.deploy(bundle, tmp_path / "repo", backend="python", transformer_only=True)
    assert (deployed / "transformer/1/bundle/model.onnx.data").read_bytes() == stored.read_bytes()


def test_a_patch_that_is_not_the_familys_is_refused(bundle):
    edit_json(bundle / "manifest.json", lambda content: content.update(patch=8))
    with pytest.raises(TrtAttnError, match="patch is 8, but FluxTransformer2DModel has 16"):
        trt_attn.load(bundle, backend="ort-cpu")


def test_tensorrt_finds_its_engine_without_reading_the_weights(bundle, monkeypatch):
    add_engine(bundle)
    pretend_tensorrt(monkeypatch, Cuda(monkeypatch), bundle)
    read, chunks = [], digests.chunks
    monkeypatch.setattr(digests, "chunks", lambda file: read.append(file.name) or chunks(file))
    trt_attn.load(bundle, backend="tensorrt")
    assert read == ["model.onnx"]
    edit_json(bundle / "manifest.json", lambda content: content["xxh128"].update(weights="0" * 32))
    with pytest.raises(TrtAttnError, match="no engine of this model"):
        trt_attn.load(bundle, backend="tensorrt")


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"deterministic": True}, "options.deterministic is True, but transformer_blocks.0.attn/Fused.* has False"),
        ({"precision": "fp32"}, "options.precision is fp32, but transformer_blocks.0.attn/Fused.* has bf16"),
        ({"block_precision": {"single_transformer_blocks.0": "fp32"}}, "options.block_precision.single_.* is fp32"),
        ({"dtype": "fp32"}, "options.dtype is fp32, but the output has bf16"),
        ({"portable": True}, "options.portable is True, but the graph has 4 fused nodes"),
    ],
)
def test_a_promise_that_the_graph_does_not_keep_is_refused(released, reader, options, message):
    def edit(manifest):
        manifest["options"] |= options
        for op in (op for stage in manifest["stages"] for op in stage["ops"]):
            op["attributes"] |= {key: options[key] for key in options.keys() & op["attributes"]}

    edit_json(released / "bundle/manifest.json", edit)
    with pytest.raises(TrtAttnError, match=f"manifest.json does not match model.onnx: {message}"):
        READERS[reader](released / "bundle")


@pytest.mark.parametrize(
    ("reader", "moment"),
    [
        (READERS["build"], "trt_attn.engine.build_engine"),
        (READERS["load"], "trt_attn.plugins.ort.session.create_session"),
        (READERS["deploy"], "trt_attn.deployment.contents.write"),
        (READERS["deploy"], "trt_attn.formats.digests.chunks"),
        (READERS["deploy"], "trt_attn.formats.manifest.Manifest.from_file"),
        (READERS["deploy"], "onnx_ir.load"),
        (lambda bundle: trt_attn.compare(bundle, backend="ort-cpu", size=32), "trt_attn.plugins.ort.session.run"),
    ],
)
def test_a_reader_stops_if_an_export_replaces_the_bundle(bundle, monkeypatch, reader, moment):
    """The new weights have the same size, and there are no digests to give them away."""
    forget_digests(bundle)
    original, exports = resolve_name(moment), [bundle]

    def after_an_export(*arguments, **keywords):
        if exports:
            with replacing(exports.pop()) as content:
                for name in FILES:
                    shutil.copy(bundle / name, content)
                flip_a_bit(content / "model.onnx.data", -2)
        return original(*arguments, **keywords)

    monkeypatch.setattr(moment, after_an_export)
    with pytest.raises(TrtAttnError, match="changed while it was being read"):
        reader(bundle)
    assert_left_nothing(bundle)


def test_a_reader_stops_once_an_export_has_committed(bundle):
    """Engines and kernels are removed before any of the three files is replaced."""
    opened = Bundle.open(bundle)
    shutil.copytree(bundle, bundle.with_name("new")).rename(bundle / ".trt-attn-pending")
    with pytest.raises(TrtAttnError, match="changed while it was being read"), opened.unchanged():
        pass
