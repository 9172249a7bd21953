"""The sample that trains a LoRA on the fused ops, and serves it."""

import runpy
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def sample():
    return runpy.run_path(str(Path(__file__).parents[1] / "samples" / "train_lora.py"))


def yellow_share(file, inner, outer):
    """Of the pixels between two distances from the centre."""
    red, green, blue = np.asarray(Image.open(file), int).transpose(2, 0, 1)
    distance = np.hypot(*(np.indices(red.shape) - 31.5))
    return ((red > 180) & (green > 150) & (blue < 110))[(inner <= distance) & (distance < outer)].mean()


def test_the_served_lora_draws_a_ring_where_the_base_model_cannot(sample, tmp_path):
    sample["main"](tmp_path)
    hole, band, ground = (yellow_share(tmp_path / "ring.png", *each) for each in ((0, 9), (14, 20), (25, 50)))
    assert hole < 0.02 and band > 0.95 and ground < 0.02
    assert yellow_share(tmp_path / "base.png", 0, 9) > 0.9


def test_two_runs_give_the_same_file_and_never_use_pytorchs_attention_in_the_transformer(sample, tmp_path):
    with mock.patch("diffusers.models.transformers.transformer_flux.dispatch_attention_fn", None):
        for name in "ab":
            sample["train"](tmp_path / name, steps=3)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
