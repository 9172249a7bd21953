"""Versions share their unchanged files with each other, and none with a bundle."""

import errno
import shutil
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file, save_file

import trt_attn
from tests.exporter.test_lora import linear_layers, lora_for
from trt_attn import TrtAttnError
from trt_attn.formats import digests

pytestmark = pytest.mark.slow

WEIGHTS = "bundle/model.onnx.data"


def content(folder):
    return {path.relative_to(folder): digests.of_file(path) for path in folder.rglob("*") if path.is_file()}


def damage(file):
    file.chmod(0o644)
    with file.open("r+b") as stream:
        stream.seek(-8, 2)
        stream.write(b"damaged!")


def test_adding_a_lora_writes_under_a_hundredth_of_the_repository(trained_pipeline, trained_lora_bundle, tmp_path):
    bundle = shutil.copytree(trained_lora_bundle, tmp_path / "bundle")
    layers = linear_layers(load_file(next(trained_pipeline.glob("transformer/*.safetensors"))), "attn")
    save_file(lora_for(layers, "transformer.", rank=8), large := tmp_path / "large.safetensors")
    save_file(lora_for(dict([layers.popitem()]), "transformer."), small := tmp_path / "small.safetensors")
    folder = trt_attn.deploy(bundle, tmp_path / "repository", lora={"large": large})
    old = {path.stat().st_ino: path.stat().st_size for path in folder.rglob("*") if path.is_file()}

    before = psutil.Process().io_counters().write_chars
    trt_attn.deploy(bundle, folder, lora={"small": small})
    written = psutil.Process().io_counters().write_chars - before
    assert small.stat().st_size < written < sum(old.values()) / 100
    assert (folder / "transformer/2/loras/large.safetensors").stat().st_ino in old

    second = content(folder / "transformer/2")
    damage(bundle / "model.onnx.data")
    shutil.rmtree(folder / "transformer/1")
    assert content(folder / "transformer/2") == second
    trt_attn.load(folder / "transformer/2/bundle")  # This checks the weights' digest.


def test_only_equal_bytes_are_shared(bundle, tmp_path, monkeypatch):
    def deploy():
        folder = trt_attn.deploy(bundle, tmp_path / "repository", backend="python")
        return max(folder.glob(f"transformer/*/{WEIGHTS}"))

    first, second = deploy(), deploy()
    assert first.samefile(second) and not second.stat().st_mode & 0o222
    damage(first)
    third = deploy()
    assert third.read_bytes() == (bundle / "model.onnx.data").read_bytes() != first.read_bytes()

    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "hardlink_to", refuse)
        fourth = deploy()
    assert fourth.read_bytes() == third.read_bytes() and not fourth.samefile(third)

    damage(bundle / "model.onnx.data")  # It now equals the first version's.
    with pytest.raises(TrtAttnError, match="has changed since the export"):
        deploy()
