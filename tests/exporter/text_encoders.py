"""The classes of text encoder that the published pipelines have, small and seeded."""

import torch

from tests.runtime.pipelines import pipeline
from tests.seeded_models import seeding

_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}


def _language(width, depth, **more):
    sizes = {"vocab_size": 128, "hidden_size": width, "intermediate_size": 32, "num_hidden_layers": depth}
    return sizes | {"num_attention_heads": 2, "num_key_value_heads": 1, "bos_token_id": 0, "eos_token_id": 1} | more


def encoder_for(case):
    """The model, for a case of `tests.exporter.models.CASES`."""
    import transformers

    if case == "wan":
        sizes = {"d_model": 48, "d_ff": 16, "d_kv": 8, "num_heads": 2, "num_layers": 2}
        return transformers.UMT5EncoderModel(transformers.UMT5Config(vocab_size=128, **sizes))
    if case == "qwen":
        text = _language(48, 2, rope_parameters={"rope_type": "default", "mrope_section": [4, 4, 4]})
        config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=_VISION | {"out_hidden_size": 48})
        return transformers.Qwen2_5_VLForConditionalGeneration(config)
    if case == "flux3":
        text = _language(6, 33, head_dim=8, rope_parameters={"rope_type": "default", "mrope_section": [2, 1, 1]})
        vision = _VISION | {"out_hidden_size": 6, "deepstack_visual_indexes": [0]}
        return transformers.Qwen3VLForConditionalGeneration(
            transformers.Qwen3VLConfig(text_config=text, vision_config=vision)
        )
    if case == "flux2 dev":
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = transformers.Mistral3Config(
            text_config=_language(16, 32, head_dim=8, model_type="mistral", sliding_window=None),
            vision_config=vision | {"model_type": "pixtral", "image_size": 32},
        )
        return transformers.Mistral3ForConditionalGeneration(config)
    return transformers.Qwen3ForCausalLM(
        transformers.Qwen3Config(**_language(16, 29, head_dim=8, tie_word_embeddings=True))
    )


def save_pipeline(case, folder):
    """Save the case's pipeline with its published class of text encoder, and return the pipeline."""
    pipe = pipeline(case)
    with seeding():
        encoder = torch.nn.Module.to(encoder_for(case), pipe.transformer.dtype).eval()
    update = pipe.update_components if case == "flux3" else pipe.register_modules
    update(text_encoder=encoder)
    pipe.save_pretrained(str(folder))
    return pipe
