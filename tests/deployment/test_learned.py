"""A transformer whose calls were learned is served through its pipeline, beside diffusers' own."""

import io
import shutil

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

import trt_attn
from tests import tiny_pipelines
from tests.conftest import _once
from tests.runtime.stand_ins import add_engine
from tests.serving.client import openai_client
from tests.serving.test_api import opened
from trt_attn import TrtAttnError
from trt_attn.formats import repository
from trt_attn.formats.bundle import Bundle

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def z_image(tmp_path_factory):
    return _once(tmp_path_factory, "Z-Image", lambda folder: tiny_pipelines.save("z_image", folder))


@pytest.fixture(scope="module")
def bundle(tmp_path_factory, z_image):
    """Its own code stays in PyTorch, around several graphs."""
    return _once(tmp_path_factory, "Z-Image bundle", lambda folder: trt_attn.export(z_image, folder))


def test_it_generates_edits_and_previews_as_diffusers_does(z_image, bundle, tmp_path):
    def assert_equal(item, pipe, **more):
        (expected,) = pipe(**call, **more, width=96, height=64, generator=torch.Generator().manual_seed(1)).images
        assert np.abs(np.asarray(opened(item), int) - np.asarray(expected)).max() <= 1

    folder = trt_attn.deploy(bundle, tmp_path / "repository", size="32..128", max_sequence_length=64)
    assert all(str(z_image.parent) not in file.read_text() for file in folder.rglob("*.json"))
    pipe, source = tiny_pipelines.load(z_image), Image.radial_gradient("L").convert("RGB")
    source.save(file := io.BytesIO(), "PNG")
    extra = {"num_inference_steps": 2, "guidance_scale": 3.0}
    call = {"prompt": "a boat", "max_sequence_length": 64, **extra}
    fields = {"model": "z-image", "prompt": "a boat", "size": "96x64", "extra_body": extra | {"seed": 1}}
    with trt_attn.serve(folder, http_port=0, grpc_port=0, metrics_port=0) as server:
        images = openai_client(server).images
        preview, last = images.generate(**fields, stream=True, partial_images=1)
        edited = images.edit(image=file.getvalue(), **fields).data[0]
    assert opened(preview).size == (96, 64)
    assert_equal(last, pipe)
    assert_equal(edited, diffusers.ZImageImg2ImgPipeline.from_pipe(pipe), image=source.resize((96, 64), Image.LANCZOS))


def test_what_it_cannot_serve_is_refused(bundle, tmp_path):
    for options, message in [
        ({"backend": "onnxruntime"}, "only through its pipeline.*--backend python"),
        ({"cache_threshold": 0.1}, "--cache-threshold"),
        ({"transformer_only": True}, "needs a single graph"),
        ({"frames": 5}, "--frames is for video"),
    ]:
        with pytest.raises(TrtAttnError, match=message):
            trt_attn.deploy(bundle, tmp_path / "repository", **options)


def test_every_graphs_engine_goes_along_and_must_cover_the_sizes(z_image, bundle, tmp_path):
    graphs = Bundle.open(shutil.copytree(bundle, tmp_path / "built")).graphs()
    for graph in graphs:
        add_engine(graph.path, size="64..128", text_tokens="1..512")
    with pytest.raises(TrtAttnError, match="Give deploy the --size, .* that build had"):
        trt_attn.deploy(graphs[0].path, tmp_path / "repository", pipeline=z_image)
    folder = trt_attn.deploy(graphs[0].path, tmp_path / "repository", pipeline=z_image, size="64..128")
    assert len(list(folder.rglob("*.engine"))) == len(graphs) > 1 and repository.latest(folder).tensorrt
