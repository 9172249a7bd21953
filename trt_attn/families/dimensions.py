"""The dimensions inside a transformer that have names of their own."""

from collections.abc import Mapping


def with_derived(sizes: Mapping[str, int]) -> dict[str, int]:
    """Add the inner dimensions that follow from the inputs' dimensions. A video token is 2 x 2 latents of a frame."""
    known = dict(sizes)
    if known.keys() >= {"latent_frames", "latent_height", "latent_width"}:
        known["image_tokens"] = known["latent_frames"] * known["latent_height"] * known["latent_width"] // 4
    if known.keys() >= {"text_tokens", "image_tokens", "reference_tokens"}:  # One reference token stands for none.
        references = known["reference_tokens"] * (known["reference_tokens"] > 1)
        known["all_tokens"] = known["text_tokens"] + known["image_tokens"] + references
    if known.keys() >= {"text_tokens", "image_tokens"}:
        known.setdefault("tokens", known["text_tokens"] + known["image_tokens"])
    elif known.keys() >= {"text_tokens", "tokens"}:
        known["image_tokens"] = known["tokens"] - known["text_tokens"]
    return known
