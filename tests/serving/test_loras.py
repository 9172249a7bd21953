"""`deploy --lora`, on the real tritonserver."""

import base64
from concurrent.futures import ThreadPoolExecutor

import diffusers
import openai
import pytest
import torch
from safetensors.torch import load_file, save_file
from tritonclient.utils import InferenceServerException

import trt_attn
from tests.exporter.test_lora import TO_Q, linear_layers, lora_for
from tests.runtime.pipelines import feed_for
from tests.serving.client import image, openai_client, png_of, sample, to_numpy
from trt_attn import TrtAttnError
from trt_attn.formats import repository
from trt_attn.serving.image_generator import ImageGenerator

pytestmark = pytest.mark.slow


OPTIONS = {"size": "32..64", "text_tokens": "1..32", "max_sequence_length": 32, "runtime": "ort-cpu"}
REQUEST = {"width": 64, "height": 48, "steps": 2, "seed": 1}
# `pop` is also a method of the ModuleDict in which PEFT keeps a text encoder's adapters.
CHOICES = {"": {}, "ink": {"ink": 1}, "pop:0.5": {"pop": 0.5}, "pop:-1, ink:0.7": {"ink": 0.7, "pop": -1}}
T5_LAYER, T5_SHAPE = "encoder.block.0.layer.1.DenseReluDense.wo", (96, 64)


def for_encoders(seed):
    clip = lora_for({"text_model.encoder.layers.0.mlp.fc1": (64, 48)}, "lora_te1_", True, alpha=8.0, seed=seed)
    return clip | lora_for({T5_LAYER: T5_SHAPE}, "lora_te3_", True, alpha=8.0, seed=seed)


@pytest.fixture(scope="module")
def files(tmp_path_factory, shared_pipeline):
    folder = tmp_path_factory.mktemp("loras")
    model = diffusers.FluxTransformer2DModel.from_pretrained(shared_pipeline / "transformer")
    kohyas = {"double_blocks.0.img_attn.qkv": (768, 256), "single_blocks.1.linear2": (256, 1280)}
    contents = {
        "ink": lora_for(linear_layers(model.state_dict(), "attn"), "transformer."),
        "pop": lora_for(kohyas, "lora_unet_", True, seed=1, alpha=2.0) | for_encoders(1),
        "merged": lora_for(kohyas, "lora_unet_", True, seed=2, alpha=2.0) | for_encoders(2),
    }
    for name, tensors in contents.items():
        save_file(tensors, folder / f"{name}.safetensors")
    return {name: folder / f"{name}.safetensors" for name in contents}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory, shared_pipeline, files):
    folder = tmp_path_factory.mktemp("bundle")
    trt_attn.export(shared_pipeline, folder, max_lora_rank=8, lora=[(files["merged"], 0.6)])
    save_file(for_encoders(3), files["merged"])  # The next training run overwrites it.
    return folder


def test_concurrent_requests_get_what_diffusers_calls_give(bundle, shared_pipeline, files, tmp_path, monkeypatch):
    """They have one prompt, whose kept embeddings must follow the text encoders' LoRAs."""
    lora = [f"{name}={files[name]}" for name in ("ink", "pop")]
    folder = trt_attn.deploy(bundle, tmp_path / "repo", lora=lora, instances=2, cache_threshold=1e-9, **OPTIONS)
    deployment = repository.latest(folder)
    model = trt_attn.load(bundle, backend="ort-cpu")
    pipe = diffusers.FluxPipeline.from_pretrained(shared_pipeline, transformer=model, dtype=torch.bfloat16)
    generator = ImageGenerator.of_deployment(pipe, deployment, deployment.pipeline)
    weight = pipe.text_encoder_2.get_submodule(T5_LAYER).weight
    down, up = lora_for({T5_LAYER: T5_SHAPE}, "", seed=2).values()
    by_hand = (weight.float() + 0.6 * 2 * up @ down).bfloat16()
    model.merge_into_text_encoders(pipe)
    torch.testing.assert_close(weight, by_hand)
    for name in ("ink", "pop"):
        pipe.load_lora_weights(files[name], adapter_name=name.upper())
    feed, images, samples = feed_for(deployment.inputs), {}, {}
    for text, scales in CHOICES.items():
        pipe.set_adapters(["INK", "POP"], [scales.get("ink", 0), scales.get("pop", 0)])
        images[text] = png_of(generator, b"a boat", **REQUEST)
        samples[text] = to_numpy(model(**feed).sample).tobytes()
    assert len({*images.values()}) == len(CHOICES)

    config = folder / "transformer/config.pbtxt"
    config.write_text(config.read_text().replace("count: 2", "count: 1"))
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))  # The VAE's bits may depend on it.
    with trt_attn.serve(folder, http_port=0, grpc_port=0, metrics_port=0) as server, ThreadPoolExecutor(4) as pool:
        asked = [*CHOICES] * 2
        served = pool.map(lambda text: image(server, prompt="a boat", lora=text, **REQUEST)[0], asked)
        assert list(served) == [images[text] for text in asked]

        def by_api(loras):
            extra = {"steps": 2, "seed": 1, "loras": loras}
            answer = openai_client(server).images.generate(prompt="a boat", size="64x48", extra_body=extra)
            return base64.b64decode(answer.data[0].b64_json)

        assert list(pool.map(by_api, [*CHOICES.values(), ["pop:0.5"]])) == [*images.values(), images["pop:0.5"]]
        for text in asked:
            choice = {"lora": torch.tensor(list(text.encode()), dtype=torch.uint8)} if text else {}
            assert sample(server, "http", feed | choice)[0] == samples[text]
        for text, message in {
            "merged+0": "but this version has ink, pop",
            "../ink": "but this version has ink, pop",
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
        ({"lora": {"a": tmp_path / "gone"}}, "The LoRA .*gone does not exist"),
        ({"lora": [f"../a={large}"]}, "use NAME=FILE"),
        ({"lora": [str(large)]}, "use NAME=FILE"),
        ({"lora": [f"a={large}"] * 2}, "names a twice"),
        ({"backend": "onnxruntime"}, "has LoRA inputs.*--backend python"),
        ({"source": shared_bundle, "lora": {"a": large}}, "needs a bundle with LoRA inputs"),
    ]:
        with pytest.raises(TrtAttnError, match=message):
            deploy(**options)
        assert not (tmp_path / "repo").exists()
    assert deploy(lora={"pop": files["pop"]}).loras == deploy().loras == ["pop"]
    assert "its clients must apply the text-encoder keys of the LoRAs pop, merged+0" in caplog.text
    assert deploy(lora="none").loras == []


def test_a_kept_lora_comes_from_the_stored_version_with_its_text_encoder_keys(bundle, files, tmp_path):
    tensors, header = load_file(files["pop"]), {"ss_output_dir": str(tmp_path)}
    save_file(
        tensors | lora_for({"encoder.block.9.q": (8, 8)}, "lora_te3_", True), file := tmp_path / "pop.safetensors"
    )
    with pytest.raises(TrtAttnError, match="block_9_q.* matches no layer of this model's text encoders"):
        trt_attn.deploy(bundle, tmp_path / "repo", lora={"pop": file}, **OPTIONS)
    save_file(tensors, file, header)
    folder = trt_attn.deploy(bundle, tmp_path / "repo", lora={"pop": file}, **OPTIONS)
    file.unlink()
    trt_attn.deploy(bundle, folder)
    for model in repository.MODELS:
        first, second = (repository.lora_file(folder / model / version, "pop").read_bytes() for version in "12")
        assert first == second and str(tmp_path).encode() not in second
    assert load_file(repository.lora_file(folder / "text_to_image" / "2", "pop")).keys() == for_encoders(1).keys()
