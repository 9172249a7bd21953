import shutil

import pytest

import trt_attn
from tests.conftest import _once

# Changes to the demo's model, and the options of the export.
VARIANTS = {
    "fp16": ({"guidance_embeds": False}, {"dtype": "fp16"}),
    "promised": (
        {"attention_head_dim": 64, "axes_dims_rope": (8, 28, 28)},
        {"precision": "fp32", "deterministic": True},
    ),
    "portable": ({}, {"dtype": "fp32", "portable": True}),
}


@pytest.fixture
def variant(tmp_path_factory, tmp_path):
    """A copy of a bundle with two dual-stream blocks, and one of its checkpoint."""

    def get(name):
        def make(folder):
            from tests.seeded_models import seeded_flux

            changes, options = VARIANTS[name]
            seeded_flux(1, num_single_layers=0, **changes).save_pretrained(folder / "checkpoint")
            trt_attn.export(folder / "checkpoint", folder / "bundle", **options)

        copy = shutil.copytree(_once(tmp_path_factory, f"compare {name}", make), tmp_path / name)
        return copy / "bundle", copy / "checkpoint"

    return get
