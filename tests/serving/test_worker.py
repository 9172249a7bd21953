"""The worker that `text_to_image` runs, in this process."""

import shutil

import numpy as np
import pytest
import torch

import trt_attn
from tests.formats.edits import edit_json
from tests.runtime.stand_ins import Cuda, pretend_tensorrt
from tests.serving.client import draw, worker_for
from trt_attn import TrtAttnError
from trt_attn.families.pipelines import run_seeded
from trt_attn.formats import repository
from trt_attn.plugins.ort import cuda_kernels
from trt_attn.serving import gpu_memory
from trt_attn.serving.rollout import Release

pytestmark = pytest.mark.slow

CALL = {"prompt": "a boat", "width": 64, "height": 48, "num_inference_steps": 3, "max_sequence_length": 16}


def by_load_pipeline(bundle, **options):
    pipe = trt_attn.load_pipeline(bundle, backend="ort-cpu", **options)
    return (255 * run_seeded(pipe, CALL, 1)).round().astype(np.uint8)


@pytest.mark.parametrize("backend", ["tensorrt", "onnxruntime"])
def test_it_runs_the_files_of_tritons_other_backends(released, monkeypatch, backend):
    """These hold no bundle."""
    expected = by_load_pipeline(bundle := released / "bundle")
    monkeypatch.setattr(cuda_kernels, "store", lambda *_: None)
    folder = trt_attn.deploy(bundle, released / "new", backend=backend, max_sequence_length=16)
    if backend == "tensorrt":
        pretend_tensorrt(monkeypatch, Cuda(monkeypatch), bundle)
    worker = worker_for(folder)
    assert worker.pipe.transformer.backend == {"onnxruntime": "ort-cpu"}.get(backend, backend)
    assert np.array_equal(draw(worker, steps=3), expected)


def test_transformer_gets_its_own_copy_only_where_there_is_room(released, monkeypatch, caplog):
    folder = trt_attn.deploy(released / "bundle", released / "new", backend="tensorrt", max_sequence_length=16)
    release = Release.read(folder)
    for gigabytes, fits in [(1.5, False), (2, True)]:  # Each process takes 0.6.
        assert release.within(gpu_memory.GpuBudget(int(gigabytes * 1e9))).serves("transformer") == fits
    assert "no room for transformer's own copy" in caplog.text
    monkeypatch.setattr(gpu_memory.memory, "stated_gpu_bytes", lambda: 1_500_000_000)
    with pytest.raises(TrtAttnError, match="no room .* --transformer-only"):
        gpu_memory.plan_on(torch.device("cuda", 0), release.deployment, is_second_copy=True)
    edit_json(folder / "transformer/1/deployment.json", lambda record: record.pop("gpu_needs"))
    for gigabytes, fits in [(8, False), (9, True)]:
        assert Release.read(folder).within(gpu_memory.GpuBudget(gigabytes * 10**9)).serves("transformer") == fits


def test_a_released_step_cache_gives_the_cached_image_whatever_came_before(released):
    file = released / "repository/transformer/1/deployment.json"
    edit_json(file, lambda record: record["settings"].update(cache_threshold=100.0))
    expected, exact = (by_load_pipeline(released / "bundle", cache_threshold=threshold) for threshold in (100, None))
    worker = worker_for(released / "repository")
    draw(worker, seed=2)
    assert np.array_equal(draw(worker, steps=3), expected) and not np.array_equal(expected, exact)
    assert np.array_equal(draw(worker, steps=3, skips=False), exact)


def test_a_released_version_without_a_pipeline_is_the_one_whose_weights_run(released):
    folder = released / "repository"
    later = shutil.copytree(folder / "transformer/1", folder / "transformer/2")
    edit_json(later / "deployment.json", lambda record: record.update(pipeline=None))
    assert repository.weights_version(folder, 1) == 2
    assert "model_warmup" in (later / "config.pbtxt").read_text()
    assert not Release.read(folder).configs["transformer"].model_warmup
    trt_attn.rollback(folder)
    assert repository.weights_version(folder, 1) == 1


def test_a_prompt_is_counted_once_and_one_that_comes_again_is_not_tokenised(released, monkeypatch):
    worker, texts = worker_for(released / "repository"), []
    tokenize = (kind := type(worker.pipe.tokenizer_2)).__call__
    monkeypatch.setattr(
        kind, "__call__", lambda *given, **options: texts.append(given[1]) or tokenize(*given, **options)
    )
    worker.generator.tokens(worker.generator.arguments_for(b"a ship")[0])
    assert texts == ["a ship"]
    draw(worker, is_counted=True)
    assert "a boat" not in texts and ["a boat"] in texts  # The second is the pipeline's own.
    texts.clear()
    draw(worker, is_counted=True, seed=2)
    assert not texts
