from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trt_attn import TrtAttnError
from trt_attn.backends.profile import bounds_for, dimension_bounds, profile_for, video_bounds
from trt_attn.formats.schema import TensorSpec
from trt_attn.sizes import parse_size


def spec(shape):
    return TensorSpec(dtype="bf16", shape=shape)


def test_pixels_become_token_counts():
    bounds = dimension_bounds(16, "512x512..2048x2048", "1..4", "1..512")
    inputs = {"hidden_states": spec(["batch", "image_tokens", 64]), "txt_ids": spec(["text_tokens", 3])}
    assert profile_for(inputs, bounds) == {
        "hidden_states": [[1, 1024, 64], [1, 4096, 64], [4, 16384, 64]],
        "txt_ids": [[1, 3], [512, 3], [512, 3]],
    }


@pytest.mark.parametrize(
    ("size", "tokens"), [(512, (1024,) * 3), ("256..512", (256, 1024, 1024)), ("2048x1024", (8192,) * 3)]
)
def test_the_tuned_size_stays_within_the_range(size, tokens):
    assert dimension_bounds(16, size, 1, 1)["image_tokens"] == tokens


def test_joined_streams_and_video_grids_get_ranges():
    bounds = dimension_bounds(16, "64x32..832x480", 1, "1..512") | video_bounds(16, "64x32..832x480", "1..81")
    inputs = {"mask": spec(["tokens"]), "video": spec(["latent_frames", "latent_height", "latent_width"])}
    assert profile_for(inputs, bounds) == {
        "mask": [[9], *[[21 * 30 * 52 + 512]] * 2],  # A video has the tokens of all its frames.
        "video": [[1, 4, 8], [21, 60, 104], [21, 60, 104]],
    }
    with pytest.raises(TrtAttnError, match="cannot make 80 frames"):
        video_bounds(16, 64, 80)
    with pytest.raises(
        TrtAttnError, match="x has the dynamic dimension 'rows', which has no range. Add: --range rows="
    ):
        profile_for({"x": spec(["rows"])}, bounds)


def defaults_of(bundle, patch=16, size=None, **changes):
    """The bounds of that bundle, if its configuration were changed so."""
    source = bundle.manifest.source.model_copy(update={"config": bundle.manifest.source.config | changes})
    manifest = bundle.manifest.model_copy(update={"source": source, "patch": patch})
    return bounds_for(SimpleNamespace(manifest=manifest), size, None, None, None)


@pytest.mark.parametrize(
    ("changes", "patch", "sides", "frames"), [({}, 16, (832, 480), 81), ({"out_channels": 48}, 32, (1280, 704), 121)]
)
def test_wans_defaults_end_at_its_usual_video_either_way_up(exported, changes, patch, sides, frames):
    bounds, (long, short) = defaults_of(exported("wan"), patch, **changes), (2 * side // patch for side in sides)
    for low, _, high in (bounds["latent_height"], bounds["latent_width"]):
        assert low <= short < long == high
    assert (bounds["latent_frames"][-1], bounds["batch"][-1]) == (frames // 4 + 1, 2)


def test_a_range_that_is_given_replaces_only_its_own_default(exported):
    bounds = defaults_of(exported("wan"), size="1280x720")
    assert (bounds["latent_width"], bounds["latent_frames"], bounds["batch"]) == ((160,) * 3, (1, 21, 21), (1, 1, 2))


@pytest.mark.parametrize(("heads", "batch"), [(32, 4), (48, 2)], ids=["klein", "dev"])
def test_only_the_widest_image_model_has_a_smaller_batch(exported, heads, batch):
    bounds = defaults_of(exported("flux2 dev"), num_attention_heads=heads)
    assert bounds == dimension_bounds(16, "512..2048", f"1..{batch}", "1..512")


@given(st.integers(1, 16384), st.integers(1, 16384), st.sampled_from(["x", "X", "\N{MULTIPLICATION SIGN}", " x "]))
def test_sizes_read_back(width, height, times):
    assert parse_size(f"{width}{times}{height}") == (width, height)


@pytest.mark.parametrize(
    ("size", "batch", "message"),
    [
        ("1000x1024", 1, "cannot patch 1000x1024: each side must be a multiple of 16. Try 992x1024"),
        ("1024..512", 1, "runs backwards"),
        ("0x512", 1, "out of range"),
        ("big", 1, "Cannot read the size 'big'"),
        ("512..", 1, "Cannot read the size ''"),
        ("512", "0..2", "Cannot read the count '0'"),
        ("512", "4..1", "write 1..4"),
    ],
)
def test_bad_ranges(size, batch, message):
    with pytest.raises(TrtAttnError, match=message):
        dimension_bounds(16, size, batch, 1)
