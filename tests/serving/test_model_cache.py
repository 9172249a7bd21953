"""What `serve` makes of a checkpoint or a bundle, up to the server's start. test_clients.py starts one."""

import logging
import os
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from safetensors.torch import save_file

import trt_attn
from tests.compatibility.interface import call_for
from tests.exporter.test_hub import hub as hub
from tests.runtime.stand_ins import Cuda, pretend_tensorrt
from tests.serving.test_api import until
from trt_attn import TrtAttnError
from trt_attn.deployment import wheel
from trt_attn.formats import repository
from trt_attn.formats.bundle import Bundle
from trt_attn.tools import model_cache, serve
from trt_attn.tools.model_cache import cached_repository

pytestmark = pytest.mark.slow

ANY_PORTS = {"http_port": 0, "grpc_port": 0, "metrics_port": 0, "api_port": 0}
VAE = "vae/diffusion_pytorch_model.safetensors"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(model_cache, "cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(wheel, "write", lambda *_: None)
    return tmp_path / "cache/models"


@pytest.fixture
def source(released):
    return released / "bundle/pipeline"


@pytest.fixture
def exports(released, source, monkeypatch):
    """The options of each export, for which a copy of the released bundle stands in."""

    def export(_, bundle, **options):
        seen.append(options)
        shutil.copytree(released / "bundle", bundle, ignore=shutil.ignore_patterns("*.engine*"))

    seen = []
    monkeypatch.setattr(trt_attn, "export", export)
    monkeypatch.setattr(model_cache, "lacking_for_tensorrt", lambda: "there is none")
    return seen


def made(model, for_deploy=None, **for_export):
    with cached_repository(model, for_export, for_deploy or {}) as folder:
        return folder


def test_a_hub_id_is_exported_built_and_deployed_once(hub, source, monkeypatch):
    shutil.copytree(source, hub.files)
    pretend_tensorrt(monkeypatch, Cuda(monkeypatch))
    monkeypatch.setattr(trt_attn, "build", partial(trt_attn.build, attention="stock"))  # This compiles no kernel.
    folder = made("maker/flux", {"size": "32..64"}, dtype="fp32")
    deployment = repository.latest(folder)
    assert (deployment.name, deployment.dtype, deployment.runtime) == ("maker/flux", "fp32", "tensorrt")
    assert deployment.pipeline and deployment.ranges["image_tokens"] == (4, 16)
    assert len(list(folder.parent.rglob("*.engine"))) == 1
    for step in ("export", "build", "deploy"):
        monkeypatch.setattr(trt_attn, step, None)
    assert made("maker/flux", {"size": "32..64"}, dtype="fp32") == folder
    hub.go_offline()
    assert made("maker/flux", {"size": "32..64"}, dtype="fp32") == folder


def test_no_change_to_a_file_or_an_option_is_served_stale(exports, source, tmp_path):
    def rewrite(file):
        """As `cp -p` would, with the same size and time."""
        before = file.stat()
        until(lambda: os.utime(file, ns=(1, before.st_mtime_ns)) or file.stat().st_ctime_ns != before.st_ctime_ns)

    save_file({}, lora := tmp_path / "lora.safetensors")
    folders = [made(source, lora=[lora])]
    (source / "outputs").mkdir()
    for name in ("nohup.out", "image.png", "outputs/a.json"):  # No step reads these.
        (source / name).touch()
    assert made(source, lora=[lora]) == folders[0] and len(exports) == 1
    for change in (
        lambda: rewrite(next(source.glob("transformer/*.safetensors"))),
        lambda: rewrite(source / VAE),
        lambda: rewrite(source / "model_index.json"),
        lambda: rewrite(lora),
        lambda: lora.with_name("adapter_config.json").write_text("{}"),
    ):
        change()
        folders.append(made(source, lora=[lora]))
        assert not folders[-2].exists()
    folders += [made(source, lora=[f"{lora}:0.5"]), made(source, {"size": 64}, lora=[lora])]
    assert len({*folders}) == len(exports) == 8 and folders[5].exists()
    homes = list(map(model_cache.slot_of, folders))  # Video jobs follow these.
    assert homes.pop(-2) not in homes and len({*homes}) == 1


def test_a_bundle_follows_its_sources_pipeline_and_what_is_being_served_stays(exports, released, source):
    bundle = shutil.copytree(released / "bundle", released / "apart", ignore=shutil.ignore_patterns("*.engine*"))
    shutil.rmtree(bundle / "pipeline")
    (bundle / "pipeline").symlink_to(source)
    with cached_repository(bundle, {}, {}) as served:
        (source / VAE).write_bytes((source / VAE).read_bytes()[:-2] + b"\0\0")
        newer = made(bundle)
        assert (served / "text_to_image/1/pipeline" / VAE).read_bytes() != (source / VAE).read_bytes()
    assert (newer / "text_to_image/1/pipeline" / VAE).read_bytes() == (source / VAE).read_bytes() and not exports


def test_a_second_command_waits_and_goes_on_where_an_interrupted_one_stopped(exports, source, monkeypatch, caplog):
    def dying(*_, **__):
        monkeypatch.setattr(trt_attn, "deploy", deploy)
        started.set()
        until(lambda: "Waiting for another command" in caplog.text)
        raise InterruptedError

    caplog.set_level(logging.INFO, "trt_attn")
    deploy, started = trt_attn.deploy, threading.Event()
    monkeypatch.setattr(trt_attn, "deploy", dying)
    with ThreadPoolExecutor(3) as pool:
        first = pool.submit(made, source)
        started.wait(200)
        others = [pool.submit(made, source) for _ in range(2)]
    (folder,) = {other.result() for other in others}
    assert isinstance(first.exception(), InterruptedError) and len(exports) == 1
    assert repository.stored_versions(folder) == [1] and list(folder.parent.iterdir()) == [folder]
    assert Bundle.open(folder / "transformer/1/bundle")


def test_a_source_that_changes_meanwhile_is_not_served(exports, source, monkeypatch):
    deploy = trt_attn.deploy
    monkeypatch.setattr(trt_attn, "deploy", lambda *given, **more: (deploy(*given, **more), (source / "vae/a").touch()))
    with pytest.raises(TrtAttnError, match="changed while they were read"):
        made(source)


def test_whatever_is_quick_to_check_is_refused_before_the_export(exports, released, source, monkeypatch):
    def refused(message, model=source, **options):
        with pytest.raises(TrtAttnError, match=message):
            trt_attn.serve(model, **ANY_PORTS | options)

    with socket.create_server(("127.0.0.1", 0)) as other:
        refused("is taken", api_port=other.getsockname()[1])
    refused("Set TRT_ATTN_API_KEY", host="0.0.0.0")
    refused("--model-name is ' '", model_name=" ")
    refused("--quantize would change nothing, since .* is exported already", released / "bundle", quantize="fp8")
    with monkeypatch.context() as patch:
        patch.setattr(serve, "cached_repository", None)  # It would build first.
        refused("cannot honour sparsity 0.5", released / "bundle", sparsity=0.5)
    refused("--size would change nothing, since .* is a repository", released / "repository", size=64)
    refused("has no text encoders or VAE. Give --pipeline", shutil.copytree(source / "transformer", released / "alone"))
    refused("does not exist", released / "missing")
    with monkeypatch.context() as patch:
        patch.setattr("trt_attn.serving.binary.find_spec", lambda _: None)
        patch.setenv("PATH", "")
        refused("No tritonserver")
    with monkeypatch.context() as patch:
        patch.setattr(serve, "find_spec", lambda name: None if name == "fastapi" else name)
        refused(r"lacks fastapi: pip install 'trt-attn\[serve\]'")
    (source / VAE).unlink()
    refused("vae has no .safetensors weights")
    assert not exports
    expected = {"model": "maker/flux", "quantize": "['fp8']", "model_name": "ours"}
    assert call_for("serve maker/flux --quantize fp8 --model-name ours").items() >= expected.items()
