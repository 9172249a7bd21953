"""A step-distilled model through two deploys and the real server, against diffusers."""

import base64
import io
import json
import logging
import shutil

import diffusers
import numpy as np
import openai
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import trt_attn
from tests.exporter.test_lora import linear_layers, lora_for
from tests.serving.client import openai_client
from trt_attn import TrtAttnError
from trt_attn.formats import repository

pytestmark = pytest.mark.slow


PROMPT = "a red circle" + " a" * 80 + " purple cross"  # CLIP does not reach its end.


@pytest.fixture(scope="module")
def schnell(tmp_path_factory, trained_pipeline):
    """The demo's pipeline without a guidance embedder, and its bundle."""
    pipe = diffusers.FluxPipeline.from_pretrained(trained_pipeline, dtype=torch.float32)
    model = type(pipe.transformer).from_config(pipe.transformer.config, guidance_embeds=False).eval()
    model.load_state_dict(pipe.transformer.state_dict(), strict=False)
    pipe.register_modules(transformer=model)
    pipe.set_progress_bar_config(disable=True)
    folder = tmp_path_factory.mktemp("schnell")
    pipe.save_pretrained(folder / "pipeline")
    for file in folder.glob("pipeline/**/*.json"):
        file.write_text(file.read_text(), encoding="utf-8-sig")
    return pipe, trt_attn.export(folder / "pipeline", folder / "bundle", max_lora_rank=8)


def test_compare_takes_its_own_steps(schnell):
    report = trt_attn.compare(schnell[1], prompt="a red circle", size=64, layers="transformer_blocks.0")
    assert report.passed and report.image_settings.steps == 4


def test_a_second_deploy_serves_diffusers_image_and_logs_no_prompt(schnell, tmp_path, caplog):
    pipe, bundle = schnell
    (sources := tmp_path / "sources").mkdir()
    layers = linear_layers(pipe.transformer.state_dict(), "attn")
    loras = {name: lora_for(layers, "transformer.", seed=seed) for seed, name in enumerate(["ink", "oil", "wax"])}
    loras["ink"] |= lora_for({"text_model.encoder.layers.0.mlp.fc1": clip_shape(pipe)}, "lora_te1_", True, alpha=4.0)
    for name, tensors in loras.items():
        save_file(tensors, sources / f"{name}.safetensors")
    pipe.vae.decoder.conv_out.bias.data += 0.2
    pipe.save_pretrained(sources / "other")

    def deploy(*added, **options):
        lora = {name: sources / f"{name}.safetensors" for name in added}
        return trt_attn.deploy(bundle, tmp_path / "repository", lora=lora, **options)

    with pytest.raises(TrtAttnError, match="--guidance is 3.5, but this model is distilled"):
        deploy(guidance=3.5)
    deploy("wax", "ink", pipeline=sources / "other", size=64, runtime="ort-cpu")
    assert repository.latest(deploy("oil", "wax")).loras == ["wax", "ink", "oil"]
    shutil.rmtree(sources)
    folder = deploy(remove_lora="wax", text_tokens="1..100")
    for file in filter(lambda path: path.is_file(), folder.rglob("*")):
        assert str(tmp_path.parent).encode() not in file.read_bytes(), file

    def diffusers_image():
        generator = torch.Generator().manual_seed(3)
        return np.asarray(pipe(PROMPT, width=64, height=64, num_inference_steps=4, generator=generator).images[0], int)

    plain = diffusers_image()
    for_clip = {key: loras["ink"].pop(key) for key in list(loras["ink"]) if key.startswith("lora_te1_")}
    pipe.load_lora_weights(loras["ink"], adapter_name="ink")
    half = diffusers_image()
    pipe.load_lora_weights(for_clip, adapter_name="clip")
    pipe.set_adapters(["ink", "clip"])
    inked = diffusers_image()
    assert np.abs(inked - half).max() > 2 and np.abs(half - plain).max() > 2

    caplog.clear()
    caplog.set_level(logging.DEBUG, "trt_attn.serving")
    with trt_attn.serve(folder, http_port=0, grpc_port=0, metrics_port=0) as server:

        def served_image(prompt=PROMPT, **fields):
            answer = openai_client(server).images.generate(prompt=prompt, extra_body={"seed": 3} | fields)
            return np.asarray(Image.open(io.BytesIO(base64.b64decode(answer.data[0].b64_json))), int)

        assert np.abs(served_image() - plain).max() <= 1
        assert np.abs(served_image(loras=["ink"]) - inked).max() <= 1
        assert openai_client(server).models.retrieve("text_to_image").loras == ["ink", "oil"]
        with pytest.raises(openai.BadRequestError, match="shorten it to at most 100"):
            served_image(PROMPT * 2)
    assert "successfully loaded 'text_to_image'" in caplog.text and "purple" not in caplog.text


def test_a_lora_that_text_to_image_could_not_apply_whole_is_refused(schnell, tmp_path):
    pipe, bundle = schnell
    layer = "transformer_blocks.0.attn.to_q"
    save_file(lora_for({layer: (pipe.transformer.inner_dim,) * 2}, "transformer."), ink := tmp_path / "ink.safetensors")
    trt_attn.deploy(bundle, tmp_path / "whole")
    whole = trt_attn.deploy(bundle, tmp_path / "whole", transformer_only=True, lora={"ink": ink})
    assert repository.latest(whole, "text_to_image").loras == ["ink"]

    folder = trt_attn.deploy(bundle, tmp_path / "earlier", transformer_only=True, lora={"ink": ink})
    record = json.loads((file := folder / "transformer/1/deployment.json").read_text())
    del record["transformer_only"], record["padded_text"]  # as an earlier release wrote it
    record["text_to_image"] = None
    record["settings"]["lora"] = {"ink": "/gone/ink.safetensors"}
    file.write_text(json.dumps(record))
    after = repository.latest(trt_attn.deploy(bundle, folder))
    assert (after.loras, after.pipeline) == (["ink"], None) and "/gone" not in after.to_json()
    with pytest.raises(TrtAttnError, match="ink were stored without any text-encoder keys"):
        trt_attn.deploy(bundle, folder, pipeline=bundle.parent / "pipeline")


def clip_shape(pipe):
    return pipe.text_encoder.config.intermediate_size, pipe.text_encoder.config.hidden_size
