"""What release 0.1.0 wrote keeps opening and running."""

import io
import json
import shutil

import pytest
import torch
from PIL import Image

import trt_attn
from tests.comparison.faults import change_weight, failures
from tests.compatibility.release import assert_released_output, captured_feed, unpack
from tests.formats.edits import edit_json
from tests.runtime.stand_ins import Cuda, pretend_tensorrt
from tests.serving.client import image, openai_client, sample
from trt_attn.formats import engines, migrations, repository
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.captures import read_capture
from trt_attn.formats.manifest import Manifest

pytestmark = pytest.mark.slow


def test_the_bundle_gives_what_it_gave(released):
    model = trt_attn.load(released / "bundle", backend="ort-cpu")
    assert_released_output(released, model(**read_capture(released / "capture.safetensors")).sample)


def test_its_engine_is_found_and_runs(released, monkeypatch):
    pretend_tensorrt(monkeypatch, Cuda(monkeypatch), released / "bundle")
    assert_released_output(
        released, trt_attn.load(released / "bundle", backend="tensorrt")(**captured_feed(released))[0]
    )


def test_its_engine_deploys(released):
    folder = trt_attn.deploy(released / "bundle", released / "new", backend="tensorrt", max_sequence_length=16)
    assert repository.latest(folder).padded_text == (16, 16) and repository.versions(folder / "text_to_image") == [1]
    assert (folder / "transformer/1/model.plan").read_bytes() == next(released.glob("bundle/*.engine")).read_bytes()


@pytest.mark.parametrize("captured", [False, True])
def test_the_bundle_compares(released, captured):
    options = {"inputs": released / "capture.safetensors"} if captured else {"size": "64x48"}
    report = trt_attn.compare(released / "bundle", backend="ort-cpu", **options)
    assert report.passed
    assert {"transformer_blocks.0.attn", "single_transformer_blocks.0.attn"} <= {each.path for each in report.layers}


def test_compare_finds_a_fault_in_it(released):
    change_weight("single_transformer_blocks.0.proj_out.weight", lambda weight: weight[3].neg_())(released / "bundle")
    report = trt_attn.compare(released / "bundle", backend="ort-cpu", size="64x48")
    assert failures(report)[0] == ("single_transformer_blocks.0", "weights")


@pytest.mark.parametrize(
    ("kind", "pattern"),
    [
        (Manifest, "bundle/manifest.json"),
        (engines.EngineRecord, "bundle/*.engine.json"),
        (repository.Deployment, "repository/transformer/1/deployment.json"),
    ],
)
@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_each_releases_files_are_upgraded_once_and_written_back_whole(tmp_path, release, kind, pattern):
    (file,) = unpack(tmp_path, release).glob(pattern)
    stored = json.loads(file.read_text())
    if release == "0.2.0" and kind is repository.Deployment:
        del stored["settings"]["lora"]  # The originals' paths. The repository has its own copies.
    current = migrations.upgraded(kind.__name__, stored, file)
    assert json.loads(kind.from_file(file, "").to_json()) == current
    assert migrations.upgraded(kind.__name__, current, file) == current
    if kind is not Manifest:  # These upgrades only add keys.
        assert current.get("settings", {}).items() >= stored.pop("settings", {}).items()
        assert {key: current[key] for key in stored} == stored


def test_its_engine_without_plugins_reads_as_stock(released):
    (file,) = released.glob("bundle/*.engine.json")
    edit_json(file, lambda record: record["recipe"].update(attention="native", launcher=None, kernels=None))
    assert engines.EngineRecord.from_file(file, "").config.attention == "stock"


def test_its_version_without_a_pipeline_keeps_the_images_before_it(released):
    folder = released / "repository"
    later = shutil.copytree(folder / "transformer/1", folder / "transformer/3")
    edit_json(later / "deployment.json", lambda deployment: deployment.update(pipeline=None))
    deployment = repository.Deployment.read(later)
    assert (deployment.replaced, deployment.transformer_only, deployment.max_sequence_length) == (1, True, 16)
    assert repository.model_versions(folder, 3) == {"text_to_image": 1, "transformer": 3}
    assert trt_attn.rollback(folder) == 1


def test_its_engine_keeps_its_name(released):
    ((path, record),) = engines.stored(bundle := Bundle.open(released / "bundle")).items()
    assert engines.path_for(bundle, record.config) == path


def test_a_new_version_keeps_the_repositorys_options(released):
    before = repository.latest(folder := released / "repository")
    trt_attn.deploy(released / "bundle", folder)
    assert repository.versions(folder / "transformer") == repository.versions(folder / "text_to_image") == [1, 2]
    after = repository.latest(folder)
    assert (after.ranges, after.runtime, after.pipeline.max_steps) == (before.ranges, "ort-cpu", 7)


def test_the_repository_serves(released):
    with trt_attn.serve(released / "repository", http_port=0, grpc_port=0, metrics_port=0) as server:
        feed = captured_feed(released)
        result = torch.frombuffer(bytearray(sample(server, "grpc", feed)[0]), dtype=torch.bfloat16)
        assert_released_output(released, result.view_as(feed["hidden_states"]))
        assert Image.open(io.BytesIO(image(server)[0])).size == (64, 48)
        extra = {"negative_prompt": "blur", "true_cfg_scale": 2, "steps": 1}  # Its configuration has no such inputs.
        assert openai_client(server).images.generate(prompt="a", size="64x48", extra_body=extra).version == 1
