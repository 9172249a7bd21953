"""What `deploy` writes. Triton's TensorRT and ONNX Runtime backends cannot run here, so their files are checked."""

import csv
import json
import logging
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
import onnx_ir as ir
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import trt_attn
from tests.compatibility.interface import call_for
from tests.formats.edits import promise
from tests.runtime.pipelines import feed_for
from tests.runtime.stand_ins import add_engine
from trt_attn import TrtAttnError
from trt_attn.backends.choice import open_step
from trt_attn.deployment import configs, container, wheel
from trt_attn.exporter.checkpoint import pipeline_files
from trt_attn.formats import repository
from trt_attn.formats.bundle import Bundle
from trt_attn.plugins.ort import session

pytestmark = pytest.mark.slow


def config_of(folder, model="transformer"):
    from google.protobuf import text_format
    from tritonclient.grpc.model_config_pb2 import ModelConfig

    return text_format.Parse((folder / model / "config.pbtxt").read_text(), ModelConfig())


def tensors(entries):
    """As (dtype, dims), by name."""
    from tritonclient.grpc.model_config_pb2 import DataType

    named = entries.items() if hasattr(entries, "items") else ((each.name, each) for each in entries)
    return {name: (DataType.Name(each.data_type).removeprefix("TYPE_"), list(each.dims)) for name, each in named}


def dockerfile(folder):
    """The last use of each instruction."""
    lines = (line.split(" ", 1) for line in (folder / "Dockerfile").read_text().splitlines())
    return {word: json.loads(rest) if word in ("RUN", "CMD") else rest for word, rest in lines}


def snapshot(folder):
    """A later version's link to a file changes only its ctime."""
    files = {path.relative_to(folder): path.stat() for path in folder.rglob("*") if path.is_file()}
    return {name: (status.st_ino, status.st_mtime_ns) for name, status in files.items()}


def test_tensorrt_gets_the_engine_and_nothing_else(bundle, tmp_path, caplog):
    add_engine(bundle, size="32..64")
    engine = add_engine(bundle, size="512..2048", text_tokens="1..512")
    with caplog.at_level(logging.INFO):
        folder = trt_attn.deploy(bundle, tmp_path / "repo", instances=2)
    names = {"config.pbtxt", "1/config.pbtxt", "1/deployment.json", "1/model.plan"}
    assert set(map(str, snapshot(folder))) == {
        "Dockerfile",
        ".dockerignore",
        *(f"transformer/{name}" for name in names),
    }
    assert (folder / "transformer/1/model.plan").read_bytes() == engine.read_bytes()
    config = config_of(folder)
    assert (config.backend, config.max_batch_size, config.HasField("dynamic_batching")) == ("tensorrt", 0, False)
    assert [(group.count, group.kind) for group in config.instance_group] == [(2, config.instance_group[0].KIND_GPU)]
    assert list(tensors(config.input)) == list(Bundle.open(bundle).manifest.inputs)
    assert tensors(config.input)["img_ids"] == ("FP32", [-1, 3])
    assert tensors(config.output) == {"sample": ("BF16", [-1, -1, 64])}
    tuned = {name: shapes[1] for name, shapes in json.loads(engine.read_bytes()).items()}
    assert {name: dims for name, (_, dims) in tensors(config.model_warmup[0].inputs).items()} == tuned
    assert "only in TensorRT 11.4.0.1" in caplog.text
    assert (
        dockerfile(folder)["CMD"][:2] == ["tritonserver", "--model-repository=/models"]
        and "docker build" in caplog.text
    )


def test_onnxruntime_takes_fp32_and_gives_the_bf16_graphs_bits(shared_bundle, tmp_path, monkeypatch):
    folder = trt_attn.deploy(shared_bundle, tmp_path / "repo", backend="onnxruntime", arch="sm_80")
    config, version = config_of(folder), folder / "transformer/1"
    assert {dtype for dtype, _ in (tensors(config.input) | tensors(config.output)).values()} == {"FP32"}
    (accelerator,) = config.optimization.execution_accelerators.gpu_execution_accelerator
    assert (accelerator.name, dict(accelerator.parameters)) == ("cuda", {"use_tf32": "0"})
    (library,) = (folder / name for name in config.model_operations.op_library_filename)
    assert len(list(library.parent.glob("kernels/sm_80/*.launch"))) == 3
    assert list(library.parent.glob("kernels/sm_80/*.cubin"))

    onnx.checker.check_model(version / "model.onnx", full_check=True)
    runner = open_step(Bundle.open(shared_bundle), "ort-cpu")
    feed = feed_for(runner.signature.inputs, batch=2)
    monkeypatch.setattr(session, "library_path", lambda: str(library))
    deployed = session.create_session(ir.load(version / "model.onnx"), version)
    assert torch.equal(session.run(deployed, {x: feed[x].float() for x in feed})["sample"], runner(feed).float())

    trt_attn.deploy(shared_bundle, folder, arch="sm_80")
    assert config_of(folder).model_operations.op_library_filename == ["transformer/2/libtrt_attn_ops.so"]


def test_python_takes_the_engine_and_its_ranges_along(bundle, tmp_path):
    engine = add_engine(bundle, launcher="cupy")
    add_engine(bundle, gpu=None)
    folder = trt_attn.deploy(bundle, tmp_path / "repo", batch=1)
    assert [each.name for each in folder.glob("transformer/1/bundle/*.engine")] == [engine.name]
    assert repository.latest(folder).ranges == {"batch": (1, 1), "image_tokens": (16, 64), "text_tokens": (1, 16)}
    assert "tensorrt-cu13==11.4.0.1" in dockerfile(folder)["RUN"]
    with pytest.raises(TrtAttnError, match="covers 64x64..128x128. Run: trt-attn build .* --size 64x64..256x256"):
        trt_attn.deploy(bundle, folder, size="64..256")


@pytest.mark.parametrize(
    ("case", "options", "deterministic", "most"),
    [("wan", {}, False, 2), ("wan", {}, True, 0), ("wan", {"batch": "2..4"}, False, 0), ("qwen", {}, False, 0)],
)
def test_dynamic_batching_only_where_it_is_valid(exported, tmp_path, case, options, deterministic, most):
    bundle = shutil.copytree(exported(case).path, tmp_path / "bundle")
    promise(bundle, deterministic=deterministic)
    config = config_of(trt_attn.deploy(bundle, tmp_path / "repo", **options))
    assert (config.max_batch_size, config.HasField("dynamic_batching")) == (most, bool(most))
    assert tensors(config.input)["encoder_hidden_states"][1] == ([-1, 48] if most else [-1, -1, 48])


@pytest.mark.parametrize(
    ("engine", "options", "message"),
    [
        (None, {"backend": "tensorrt"}, "has no engine. On a GPU machine with TensorRT, run: trt-attn build"),
        ({"gpu": None}, {"backend": "tensorrt"}, "only a TensorRT-RTX engine"),
        ({"gpu": None}, {"runtime": "tensorrt"}, "only a TensorRT-RTX engine"),
        ({"model": "other"}, {"backend": "tensorrt"}, "only engines of other weights"),
        ({"launcher": "cupy"}, {"backend": "tensorrt"}, "launches its kernels from Python"),
        ({"launcher": "cupy"}, {"cuda_graph": True}, "launches its kernels from Python"),
        ({"weight_streaming": True}, {"backend": "tensorrt"}, "streams weights"),
        ({}, {"backend": "tensorrt", "size": 64}, "--size is for --backend python and text_to_image"),
        ({}, {"backend": "tensorrt", "cuda_graph": True}, "--cuda-graph is for --backend python"),
        (None, {"backend": "vllm"}, "Unknown backend 'vllm'"),
        (None, {"instances": 0}, "--instances is 0"),
        (None, {"max_steps": 5}, "--max-steps is for text_to_image"),
        (None, {"arch": "sm_80"}, "--arch is for"),
        (None, {"frames": 5}, "--frames is for video models"),
        (None, {"pipeline": "nowhere"}, "nowhere is not a whole pipeline"),
    ],
)
def test_what_could_not_load_or_would_be_ignored_is_refused(bundle, tmp_path, engine, options, message):
    if engine is not None:
        add_engine(bundle, **engine)
    with pytest.raises(TrtAttnError, match=message):
        trt_attn.deploy(bundle, tmp_path / "repo", **options)
    assert list(tmp_path.iterdir()) == [bundle]


def test_deploying_again_adds_a_version_and_touches_no_other(shared_bundle, shared_fp32_bundle, tmp_path, monkeypatch):
    folder = trt_attn.deploy(shared_bundle, tmp_path / "repo")
    first = snapshot(folder / "transformer")
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: trt_attn.deploy(shared_bundle, folder), range(2)))
    assert repository.versions(folder / "transformer") == [1, 2, 3]
    assert first.items() <= snapshot(folder / "transformer").items()

    before = snapshot(tmp_path)
    with pytest.raises(TrtAttnError, match="hidden_states is .*bf16.* would be .*fp32.*Deploy to a new folder"):
        trt_attn.deploy(shared_fp32_bundle, folder)
    with pytest.raises(TrtAttnError, match="the backend is python, but in this version it would be onnxruntime"):
        trt_attn.deploy(shared_bundle, folder, backend="onnxruntime")
    with pytest.raises(TrtAttnError, match="is not a repository from trt-attn deploy"):
        trt_attn.deploy(shared_bundle, tmp_path)

    def interrupt(*_):
        assert [each.name for each in folder.iterdir() if each.is_dir()] == ["transformer"]  # Triton would load it.
        raise KeyboardInterrupt

    monkeypatch.setattr(configs, "transformer", interrupt)
    for target in (folder, tmp_path / "new"):
        with pytest.raises(KeyboardInterrupt):
            trt_attn.deploy(shared_bundle, target)
    assert (snapshot(tmp_path), list(tmp_path.iterdir())) == (before, [folder])


def test_options_hold_until_they_are_given_again(bundle, shared_pipeline, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    add_engine(bundle, size="32..256", text_tokens="1..512")
    options = {"instances": 3, "size": "64..128", "max_steps": 10, "runtime": "tensorrt", "cuda_graph": True}
    first = repository.latest(folder := trt_attn.deploy(bundle, tmp_path / "repo", pipeline=shared_pipeline, **options))
    trt_attn.deploy(bundle, folder, transformer_only=True)
    third = repository.latest(trt_attn.deploy(bundle, folder, pipeline=shared_pipeline))
    assert third == first.model_copy(update={"replaced": 2})
    assert config_of(folder).instance_group[0].count == 3
    assert "--instances 3 --size 64..128 --max-steps 10 --runtime tensorrt --cuda-graph" in caplog.text
    last = repository.latest(trt_attn.deploy(bundle, folder, size=64, runtime="auto", cuda_graph=False))
    assert (last.ranges["image_tokens"], last.runtime, last.cuda_graph) == ((16, 16), None, False)
    with pytest.raises(TrtAttnError, match="text_to_image makes one image at a time"):
        trt_attn.deploy(bundle, folder, transformer_only=True, batch=2)
    with pytest.raises(TrtAttnError, match="text_to_image makes one image at a time"):
        trt_attn.deploy(bundle, tmp_path / "new", pipeline=shared_pipeline, batch=2)


def test_the_plugin_library_ships_with_an_engine_that_needs_it(bundle, tmp_path, caplog):
    caplog.set_level(logging.INFO, "trt_attn")
    add_engine(bundle)
    folder = trt_attn.deploy(bundle, tmp_path / "repo", transformer_only=True)
    assert "--backend-config" not in caplog.text
    add_engine(bundle, launcher="library")
    trt_attn.deploy(bundle, folder, transformer_only=True)
    shipped = folder / "libtrt_attn_plugins.so"
    assert shipped.read_bytes() == Path(trt_attn.plugins.tensorrt.library_path()).read_bytes()
    assert f"--backend-config=tensorrt,plugins={shipped} " in caplog.text
    assert "--backend-config=tensorrt,plugins=/models/libtrt_attn_plugins.so" in dockerfile(folder)["CMD"]


def test_a_step_cache_needs_the_images_the_python_backend_and_a_split_engine(bundle, shared_pipeline, tmp_path):
    def deploy(**options):
        return trt_attn.deploy(bundle, tmp_path / "repo", **{"pipeline": shared_pipeline} | options)

    add_engine(bundle)
    for options, message in [
        ({"cache_threshold": -1}, "is -1; use a number of 0 or more"),
        ({"pipeline": None, "transformer_only": True}, "is for text_to_image"),
        ({"backend": "tensorrt"}, "needs --backend python, not tensorrt"),
        ({}, "needs an engine in three parts. Run trt-attn build .* --step-cache"),
    ]:
        with pytest.raises(TrtAttnError, match=f"--cache-threshold {message}"):
            deploy(**{"cache_threshold": 0.1} | options)
    config = deploy(cache_threshold=0.1, runtime="ort-cpu") / "transformer/config.pbtxt"
    assert repository.latest(deploy()).settings.cache_threshold == 0.1
    assert "model_warmup" not in config.read_text() and "on_demand" in config.read_text()
    assert repository.latest(deploy(pipeline=None, transformer_only=True)).skipping.cache_threshold == 0.1


def test_an_engine_for_another_server_is_pointed_out(bundle, tmp_path, caplog):
    add_engine(bundle)
    folder = trt_attn.deploy(bundle, tmp_path / "repo", transformer_only=True)
    assert "cannot load" not in caplog.text
    add_engine(bundle, version="11.3.0.7")
    trt_attn.deploy(bundle, folder)
    assert "The last one was for TensorRT 11.4.0.1" in caplog.text
    assert "has TensorRT 11.4.0, and cannot load it. Put in a release that has 11.3.0.7" in caplog.text


def test_a_pipeline_as_the_source_adds_text_to_image(shared_fp32_bundle, shared_bundle, tmp_path, caplog):
    folder = trt_attn.deploy(shared_fp32_bundle, tmp_path / "repo")
    assert [each.name for each in config_of(folder, "text_to_image").input if not each.optional] == ["prompt"]
    parts = {each.name for each in (folder / "text_to_image/1/pipeline").iterdir()}
    assert "vae" in parts and "transformer" not in parts
    assert not any(path.is_symlink() for path in folder.rglob("*"))
    assert not (trt_attn.deploy(shared_bundle, tmp_path / "plain") / "text_to_image").exists()
    assert "no text_to_image model" in caplog.text


def test_with_a_pipeline_the_default_backend_holds_an_engine_once(bundle, shared_pipeline, tmp_path, caplog):
    add_engine(bundle, text_tokens="1..512")
    assert repository.latest(trt_attn.deploy(bundle, tmp_path / "once", pipeline=shared_pipeline)).backend == "python"
    assert "own copy of the weights" not in caplog.text
    folder = trt_attn.deploy(bundle, tmp_path / "twice", pipeline=shared_pipeline, backend="tensorrt")
    assert "own copy of the weights" in caplog.text and config_of(folder).model_warmup
    assert dockerfile(folder)["RUN"][-2].endswith(".whl[serve,cupy,tensorrt]")


def test_one_set_of_a_pipelines_weights_is_taken(shared_bundle, shared_pipeline, exported, tmp_path):
    folder, bundle = shutil.copytree(shared_pipeline, tmp_path / "pipeline"), Bundle.open(shared_bundle)

    def weights():
        found = pipeline_files.find(bundle, folder)
        return found.variant, sorted(file.name for file in found.files if file.parent.name == "text_encoder")

    shards = ["model.fp16-00001-of-00002.safetensors", "model.fp16-00002-of-00002.safetensors"]
    for name in (*shards, "model.safetensors.index.fp16.json", "pytorch_model.bin"):
        (folder / "text_encoder" / name).write_text(json.dumps({"weight_map": dict(enumerate(shards))}))
    assert weights() == (None, ["config.json", "model.safetensors"])
    (folder / "text_encoder/model.safetensors").unlink()
    assert weights() == ("fp16", ["config.json", *shards, "model.safetensors.index.fp16.json"])
    next(folder.glob("vae/*.safetensors")).unlink()
    with pytest.raises(TrtAttnError, match="vae has no .safetensors weights"):
        weights()
    with pytest.raises(TrtAttnError, match="is a FluxPipeline, expected ChromaPipeline"):
        pipeline_files.find(exported("chroma"), folder)


def test_the_dockerfiles_steps_install_the_wheel_and_start_the_server(shared_bundle, tmp_path):
    """No Docker engine runs here, so its steps are followed by hand."""
    steps = dockerfile(folder := trt_attn.deploy(shared_bundle, tmp_path / "repo"))
    assert f"torch=={torch.__version__.partition('+')[0]}\n" in (folder / wheel.PINS).read_text()
    assert call_for(shlex.join(steps["CMD"][1:])).items() >= {"model": "/models", "host": "0.0.0.0"}.items()
    (image := tmp_path / "image").mkdir()
    for name in steps["COPY"].split()[:-1]:
        assert f"!{name}" in (folder / ".dockerignore").read_text().split()
        shutil.copy(folder / name, image)
    offline = ["-q", "--no-deps", "--no-index", "--no-compile", "--target", tmp_path / "site"]
    subprocess.run([sys.executable, "-m", *steps["RUN"], *offline], check=True, cwd=image)
    assert (tmp_path / "site/bin/trt-attn").is_file()
    check = (
        "import trt_attn.plugins.ort as ort, importlib.metadata as m; print(ort.library_path(), m.requires('trt-attn'))"
    )
    result = subprocess.run([sys.executable, "-S", "-c", check], cwd=tmp_path / "site", capture_output=True, text=True)
    assert str(tmp_path / "site") in result.stdout and "diffusers" in result.stdout, result.stderr
    for name in ("serving/transformer.py", "exporter/trace/blocks.py", "plugins/cuda/kernels/tiles.cuh"):
        assert (tmp_path / "site/trt_attn" / name).is_file()


def test_the_container_command_keeps_any_path_whole(shared_bundle, tmp_path):
    folder = trt_attn.deploy(shared_bundle, tmp_path / "repo")

    @given(st.text(" é'\",:;$`\\*=", min_size=1, max_size=12))
    def check(name):
        moved = folder.rename(tmp_path / name)
        words = shlex.split(container.command(moved))
        moved.rename(folder)
        assert next(csv.reader([words[words.index("--mount") + 1]]))[1] == f"source={moved}"

    check()
