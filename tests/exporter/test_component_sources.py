"""A pipeline's text encoders and VAE, as export reads them and learns their calls. Nothing here is traced."""

import shutil

import diffusers
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.exporter.models import CLIP, seeded
from tests.exporter.text_encoders import save_pipeline
from tests.runtime.pipelines import pipeline
from trt_attn import TrtAttnError
from trt_attn.exporter.pipeline.probes import learn_calls
from trt_attn.exporter.pipeline.source import SourcePipeline
from trt_attn.families import family_for

pytestmark = pytest.mark.slow

# The outputs that diffusers' source reads, and how often it calls the VAE's decoder.
PIPELINES = {
    "flux2 dev": ({f"hidden_states.{layer}" for layer in (10, 20, 30)}, 1),
    "klein in fp16": ({f"hidden_states.{layer}" for layer in (9, 18, 27)}, 1),
    "flux3": ({f"hidden_states.{layer}" for layer in range(4, 33, 4)}, 1),
    "qwen": ({"hidden_states.2"}, 1),
    "wan": ({"last_hidden_state"}, 3),
}


def assert_reads_as_its_library(source, name, dtype=torch.float32, **options):
    kind = getattr(diffusers if name == "vae" else transformers, source.class_name(name))
    loaded = kind.from_pretrained(source.files.folder / name, dtype=dtype, **options).state_dict()
    expected = {key: x for key, x in loaded.items() if key != "bn.num_batches_tracked"}
    checkpoint, state = source.checkpoint(name), source.model(name, dtype).state_dict()
    found = {key: checkpoint.tensor(key, state[key].dtype) for key in checkpoint.tensors}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("case", PIPELINES)
def test_weights_and_calls_of_each_published_class(case, tmp_path):
    save_pipeline(case, tmp_path)
    source = SourcePipeline(tmp_path, None, [])
    for name in ("text_encoder", "vae"):
        assert_reads_as_its_library(source, name, torch.float16)
    for run in learn_calls(source, family_for(source.config("transformer"))).runs:
        decodes, encodes = (run.calls["vae"][part] for part in ("decoder", "encoder"))
        assert (run.outputs_read["text_encoder"], len(decodes)) == PIPELINES[case]
        assert [call[0][0].shape[-2:] for call in encodes] == [(run.height, run.width)] * len(decodes)


@pytest.fixture
def folder(shared_pipeline, tmp_path):
    return shutil.copytree(shared_pipeline, tmp_path / "pipeline")


def edit(file, change):
    save_file(change({key: x.clone() for key, x in load_file(file).items()}), file, {"format": "pt"})


def test_files_from_older_libraries(folder):
    def old_clip(tensors):
        named = {f"text_model.{key.removeprefix('text_model.')}": x for key, x in tensors.items()}
        return named | {"text_model.embeddings.position_ids": torch.arange(77)[None]}

    def old_vae(tensors):
        for new, old in {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}.items():
            tensors = {key.replace(new, old): x for key, x in tensors.items()}
        return tensors

    edit(folder / "text_encoder/model.safetensors", old_clip)
    edit(
        folder / "text_encoder_2/model.safetensors", lambda t5: t5 | {"decoder.final_layer_norm.weight": torch.ones(4)}
    )
    edit(folder / "vae/diffusion_pytorch_model.safetensors", old_vae)
    source = SourcePipeline(folder, None, [])
    for name in source.models:
        assert_reads_as_its_library(source, name)


def test_a_variant_in_shards_is_taken_where_a_part_has_it(folder):
    t5 = transformers.T5EncoderModel.from_pretrained(folder / "text_encoder_2", dtype=torch.float16)
    t5.shared.weight.data *= 2
    t5.save_pretrained(folder / "text_encoder_2", variant="fp16", max_shard_size="30KB")
    source = SourcePipeline(folder, "fp16", [])
    assert_reads_as_its_library(source, "text_encoder_2", torch.float16, variant="fp16")
    assert_reads_as_its_library(source, "text_encoder")


LAYER = "encoder.block.0.layer.0.SelfAttention.q"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t5: {key: x for key, x in t5.items() if LAYER not in key}, f"has no tensor {LAYER}.weight"),
        (lambda t5: t5 | {f"{LAYER}.weight": torch.ones(2, 2)}, r"has shape \[2, 2\], expected \[32, 96\]"),
        (lambda t5: t5 | {f"{LAYER}.multiplier": torch.ones(1)}, "multiplier in .* changes a layer"),
    ],
)
def test_weights_that_do_not_fit_are_refused(folder, change, message):
    edit(folder / "text_encoder_2/model.safetensors", change)
    with pytest.raises(TrtAttnError, match=message):
        SourcePipeline(folder, None, []).checkpoint("text_encoder_2")


def test_a_pipeline_that_needs_an_image_is_given_one(tmp_path, monkeypatch):
    from diffusers.pipelines.wan import pipeline_wan_i2v

    monkeypatch.setattr(pipeline_wan_i2v, "basic_clean", str)  # It needs ftfy.
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1}
    parts = pipeline("wan").components | {
        "transformer": seeded("wan", in_channels=36, out_channels=16, num_attention_heads=1, **CLIP),
        "image_encoder": transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**sizes, patch_size=14)),
        "image_processor": transformers.CLIPImageProcessorPil(),
    }
    diffusers.WanImageToVideoPipeline(**parts).save_pretrained(tmp_path)
    source = SourcePipeline(tmp_path, None, [])
    for run in learn_calls(source, family_for(source.config("transformer"))).runs:
        assert run.outputs_read["image_encoder"] == {"hidden_states.1"}
        assert len(run.calls["vae"]["encoder"]) == 3
