"""The stock pipeline of each family, small and seeded, and inputs for a graph."""

import inspect

import torch

from tests.exporter.models import CASES, seeded
from tests.seeded_models import SMALL_VAE, letter_tokenizer, seeded_pipeline, seeding
from trt_attn.ops import dtypes

_CHAT = "{% for m in messages %}[{{ m.content if m.content is string else m.content[0].text[-600:] }}]{% endfor %}"


def pipeline(case):
    """For a case of `CASES`, or "flux1" for the demo's."""
    pipe = {"flux1": seeded_pipeline, "flux3": flux3_pipeline}.get(case, lambda: _other(case))()
    pipe.set_progress_bar_config(disable=True)
    return pipe


def bare_pipeline(name, **parts):
    """With None for the parts that are not given, so it must be called with embeddings."""
    import diffusers

    kind = getattr(diffusers, name)
    needed = [key for key, each in inspect.signature(kind).parameters.items() if each.default is each.empty]
    pipe = kind(**dict.fromkeys(needed) | {"scheduler": diffusers.FlowMatchEulerDiscreteScheduler()} | parts)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def flux3_pipeline(transformer=None):
    """The modular pipeline that suits the transformer. Qwen3-VL's own processor would need torchvision."""
    import diffusers
    import transformers

    transformer = transformer or seeded("flux3", **CASES["flux3"][1])
    blocks = diffusers.Flux3DistilledAutoBlocks() if transformer.config.flow_map else diffusers.Flux3AutoBlocks()
    blocks.sub_blocks.pop("prompt_upsampler")
    pipe = blocks.init_pipeline()
    sizes = {"hidden_size": 6, "intermediate_size": 4, "num_hidden_layers": 32, "head_dim": 4}  # It joins 8 layers.
    with seeding():
        config = transformers.Qwen3Config(vocab_size=128, num_attention_heads=1, num_key_value_heads=1, **sizes)
        parts = {
            "text_encoder": transformers.Qwen3ForCausalLM(config),
            "vae": diffusers.AutoencoderKLFlux2(**SMALL_VAE),
        }
    pipe.update_components(
        tokenizer=transformers.LlavaProcessor(
            transformers.CLIPImageProcessorPil(), letter_tokenizer(512), chat_template=_CHAT
        ),
        transformer=transformer,
        **{name: part.type(transformer.dtype).eval() for name, part in parts.items()},
    )
    return pipe


def _other(case):
    import diffusers
    import transformers

    family, changes, options = CASES[case]
    dtype, tokenizer = dtypes.TORCH[options.get("dtype", "bf16")], letter_tokenizer(512)
    tokenizer.chat_template = _CHAT
    video = {"base_dim": 4, "z_dim": 16, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1}

    def decoder(width, depth):
        sizes = {"hidden_size": width, "intermediate_size": 16, "num_hidden_layers": depth, "head_dim": 8}
        heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
        return transformers.Qwen3ForCausalLM(transformers.Qwen3Config(vocab_size=128, **sizes, **heads))

    def t5():
        sizes = {"d_model": 48, "d_ff": 16, "d_kv": 8, "num_heads": 2, "num_layers": 1}
        return transformers.T5EncoderModel(transformers.T5Config(vocab_size=128, **sizes))

    with seeding():
        if family == "flux2":  # It joins three layers' states.
            name = "Flux2KleinPipeline" if "klein" in case else "Flux2Pipeline"
            encoder, vae = decoder(16, 30), diffusers.AutoencoderKLFlux2(**SMALL_VAE)
        elif family == "chroma":
            name, encoder = "ChromaPipeline", t5()
            vae = diffusers.AutoencoderKL(**SMALL_VAE, latent_channels=16, shift_factor=0.1)
        elif family == "qwen":
            name, encoder, vae = "QwenImagePipeline", decoder(48, 1), diffusers.AutoencoderKLQwenImage(**video)
        else:
            name, encoder, vae = "WanPipeline", t5(), diffusers.AutoencoderKLWan(**video)
    return getattr(diffusers, name)(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=vae.type(dtype).eval(),
        text_encoder=encoder.type(dtype).eval(),
        tokenizer=tokenizer,
        transformer=seeded(family, **changes).type(dtype),
    )


def feed_for(inputs, seed=0, **dimensions):
    """Seeded tensors for the `inputs` of a manifest or a deployment."""
    dimensions = {"batch": 1, "image_tokens": 16, "text_tokens": 7} | dimensions
    dimensions = {"latent_frames": 1, "latent_height": 4, "latent_width": 6} | dimensions
    dimensions["tokens"] = dimensions["image_tokens"] + dimensions["text_tokens"]
    generator = torch.Generator().manual_seed(seed)
    return {
        name: torch.rand(spec.sized(dimensions), generator=generator).to(dtypes.TORCH[spec.dtype])
        for name, spec in inputs.items()
    }
