"""`deploy --lora`, on the real tritonserver."""

import base64
from concurrent.futures import ThreadPoolExecutor

import diffusers
import openai
import pytest
import torch
from safetensors.torch import save_file
from tritonclient.utils import InferenceServerException

import trt_attn
from tests.exporter.test_lora import TO_Q, linear_layers, lora_for
from tests.runtime.pipelines import feed_for
from tests.serving.client import image, openai_client, sample, to_numpy
from trt_attn import TrtAttnError
from trt_attn.backends.limits import Limits
from trt_attn.formats import repository
from trt_attn.serving.image_generator import ImageGenerator

OPTIONS = {"size": "32..64", "text_tokens": "1..32", "runtime": "ort-cpu"}
REQUEST = {"width": 64, "height": 48, "steps": 2, "seed": 1}
CHOICES = {"": {}, "ink": {"ink": 1}, "oil:0.5": {"oil": 0.5}, "oil:-1, ink:0.7": {"ink": 0.7, "oil": -1}}


def for_clip(seed):
    return lora_for({"text_model.encoder.layers.0.mlp.fc1": (64, 48)}, "lora_te1_", True, alpha=8.0, seed=seed)


@pytest.fixture(scope="module")
def files(tmp_path_factory, shared_pipeline):
    folder = tmp_path_factory.mktemp("loras")
    model = diffusers.FluxTransformer2DModel.from_pretrained(shared_pipeline / "transformer")
    kohyas = {"double_blocks.0.img_attn.qkv": (768, 256), "single_blocks.1.linear2": (256, 1280)}
    contents = {
        "ink": lora_for(linear_layers(model.state_dict(), "attn"), "transformer."),
        "oil": lora_for(kohyas, "lora_unet_", True, seed=1, alpha=2.0) | for_clip(1),
        "merged": lora_for(kohyas, "lora_unet_", True, seed=2, alpha=2.0) | for_clip(2),
    }
    for name, tensors in contents.items():
        save_file(tensors, folder / f"{name}.safetensors")
    return {name: folder / f"{name}.safetensors" for name in contents}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory, shared_pipeline, files):
    return trt_attn.export(
        shared_pipeline, tmp_path_factory.mktemp("bundle"), max_lora_rank=8, lora=[(files["merged"], 0.6)]
    )


@pytest.mark.parametrize("options", [{"instances": 2}, {"cache_threshold": 1e-9}], ids=["remote steps", "own steps"])
def test_concurrent_requests_get_what_diffusers_calls_give(
    bundle, shared_pipeline, files, tmp_path, monkeypatch, options
):
    lora = [f"{name}={files[name]}" for name in ("ink", "oil")]
    deployment = repository.latest(
        folder := trt_attn.deploy(bundle, tmp_path / "repo", lora=lora, **OPTIONS, **options)
    )
    model = trt_attn.load(bundle, backend="ort-cpu")
    pipe = diffusers.FluxPipeline.from_pretrained(shared_pipeline, transformer=model, dtype=torch.bfloat16)
    generator = ImageGenerator(pipe, Limits.of_deployment(deployment.ranges, deployment.patch), 9)
    pipe.load_lora_weights(for_clip(2), adapter_name="merged")
    for name in ("ink", "oil"):
        pipe.load_lora_weights(files[name], adapter_name=name)
    feed, images, samples = feed_for(deployment.inputs), {}, {}
    for text, scales in CHOICES.items():
        model.set_adapters([*scales], [*scales.values()])
        own = {"merged": 0.6} | {name: scales[name] for name in scales.keys() & {"oil"}}
        diffusers.loaders.lora_base.set_adapters_for_text_encoder([*own], pipe.text_encoder, [*own.values()])
        images[text] = generator.generate(*generator.arguments_for(b"a boat", **REQUEST))
        samples[text] = to_numpy(model(**feed).sample).tobytes()
    assert len({*images.values()}) == len(CHOICES)

    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))  # The VAE's bits may depend on it.
    with trt_attn.serve(folder, http_port=0, grpc_port=0, metrics_port=0) as server, ThreadPoolExecutor(4) as pool:
        asked = [*CHOICES] * 2
        served = pool.map(lambda text: image(server, prompt="a boat", lora=text, **REQUEST)[0], asked)
        assert list(served) == [images[text] for text in asked]

        def by_api(loras):
            extra = {"steps": 2, "seed": 1, "loras": loras}
            answer = openai_client(server).images.generate(prompt="a boat", size="64x48", extra_body=extra)
            return base64.b64decode(answer.data[0].b64_json)

        assert list(pool.map(by_api, [*CHOICES.values(), ["oil:0.5"]])) == [*images.values(), images["oil:0.5"]]
        for text in asked:
            choice = {"lora": torch.tensor(list(text.encode()), dtype=torch.uint8)} if text else {}
            assert sample(server, "http", feed | choice)[0] == samples[text]
        for text, message in {
            "merged+0": "but this version has ink, oil",
            "../ink": "but this version has ink, oil",
            "ink,ink": "twice",
            "ink:nan": "use a number",
            "ink:1e39": "would overflow bf16",
        }.items():
            with pytest.raises(InferenceServerException, match=f"INVALID_ARGUMENT.*{message}"):
                image(server, lora=text)
            with pytest.raises(openai.BadRequestError, match=message) as caught:
                by_api(text)
            assert caught.value.param == "loras"
        assert image(server, prompt="a boat", **REQUEST)[0] == images[""]


def test_deploy_keeps_its_loras_and_refuses_what_it_cannot_serve(bundle, shared_bundle, files, tmp_path, caplog):
    def deploy(source=bundle, **options):
        return repository.latest(trt_attn.deploy(source, tmp_path / "repo", transformer_only=True, **options))

    save_file(lora_for({TO_Q: (256, 256)}, "", rank=9), large := tmp_path / "large.safetensors")
    save_file({f"{TO_Q}.diff": torch.ones(256, 256)}, whole := tmp_path / "whole.safetensors")
    for options, message in [
        ({"lora": {"a": large}}, "The LoRA a would need rank 9 .* --max-lora-rank 9"),
        ({"lora": {"a": whole}}, "diff in .* is not a plain low-rank change"),
        ({"lora": {"a": tmp_path / "gone"}}, "The LoRA a is not at"),
        ({"lora": [f"../a={large}"]}, "use NAME=FILE"),
        ({"lora": [str(large)]}, "use NAME=FILE"),
        ({"lora": [f"a={large}"] * 2}, "names a twice"),
        ({"backend": "onnxruntime"}, "has LoRA inputs.*--backend python"),
        ({"source": shared_bundle, "lora": {"a": large}}, "needs a bundle with LoRA inputs"),
    ]:
        with pytest.raises(TrtAttnError, match=message):
            deploy(**options)
        assert not (tmp_path / "repo").exists()
    assert deploy(lora={"oil": files["oil"]}).loras == deploy().loras == ["oil"]
    assert "3 tensors of oil.safetensors for a text encoder" in caplog.text
    assert deploy(lora="none").loras == []
