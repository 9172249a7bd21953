"""What release 0.2.0 wrote keeps opening and running: a bundle in FP8 with a merged LoRA and LoRA inputs."""

import base64
import io
import logging

import numpy as np
import pytest
from PIL import Image

import trt_attn
from tests.compatibility.release import assert_released_output, captured_feed, unpack
from tests.plugins.cuda.stand_ins import pretend_gpu
from tests.runtime.stand_ins import Cuda, pretend_tensorrt
from tests.serving.client import openai_client
from tests.serving.test_api import until

pytestmark = pytest.mark.slow


@pytest.fixture
def released(tmp_path):
    return unpack(tmp_path / "released", "0.2.0")


@pytest.mark.parametrize("backend", ["ort-cpu", "tensorrt"])
def test_the_bundle_and_its_engine_give_what_they_gave(released, monkeypatch, backend):
    if backend == "tensorrt":
        pretend_tensorrt(monkeypatch, Cuda(monkeypatch), released / "bundle")
        pretend_gpu(monkeypatch, "sm_89")
    model = trt_attn.load(released / "bundle", backend=backend)
    model.ignore_text_encoder_keys()  # The capture has its embeddings.
    assert_released_output(released, model(**captured_feed(released))[0])


def test_the_bundle_compares_on_its_capture(released):
    report = trt_attn.compare(released / "bundle", backend="ort-cpu", inputs=released / "capture.safetensors")
    assert report.passed and report.complete


def test_the_repository_takes_a_version_and_rolls_back_with_the_same_images(released, caplog):
    """The LoRA's original file is gone. Another CPU may round differently, but by far less than the LoRA changes."""

    def check(version):
        for name, choice in {"plain": {}, "style": {"loras": {"style": 1}}}.items():
            settings = {"seed": 5, "steps": 2} | choice
            answer = openai_client(server).images.generate(prompt="a boat", size="64x48", extra_body=settings)
            image = np.asarray(Image.open(io.BytesIO(base64.b64decode(answer.data[0].b64_json))), int)
            assert answer.version == version
            assert np.abs(image - stored[name]).mean() < np.abs(stored["plain"] - stored["style"]).mean() / 3

    caplog.set_level(logging.INFO, "trt_attn.serving")
    folder = trt_attn.deploy(released / "bundle", released / "repository")
    stored = {name: np.asarray(Image.open(released / f"{name}.png"), int) for name in ("plain", "style")}
    with trt_attn.serve(folder, http_port=0, grpc_port=0, metrics_port=0) as server:
        check(2)
        trt_attn.rollback(folder)
        until(lambda: "Serving version 1." in caplog.text)
        check(1)
