"""A sample of `benchmarks/transformer_classes.py`."""

import pytest

import trt_attn
from tests.transformer_classes import judge
from tests.transformer_classes.cases import installed_classes

pytestmark = pytest.mark.slow


def test_every_installed_class_has_a_case():
    assert installed_classes() == sorted([*judge.CASES, *judge.NOT_IMAGE_OR_VIDEO])


@pytest.mark.parametrize(
    ("name", "form", "attention", "norm_rope"),
    [
        ("MiniMaxH3Transformer3DModel", "one graph", 3, 3),  # RoPE on a part of each head
        ("QwenImage21Transformer2DModel", "runs of blocks", 4, 2),  # attention on segments of the tokens
        ("HunyuanVideo15Transformer3DModel", "runs of blocks", 3, 2),  # repeated columns, and text without RoPE
        ("ZImageTransformer2DModel", "runs of blocks", 4, 4),  # complex tables, with autocast off
    ],
)
def test_a_class_is_fused_and_matches_at_unseen_sizes(tmp_path, name, form, attention, norm_rope):
    result = judge.judge(name, tmp_path / "bundle")
    assert result.matches and result.other_calls, result
    assert (result.form, result.attention, result.norm_rope) == (form, attention, norm_rope)
    assert not result.attention_left and not result.norm_rope_left


def test_a_bundle_that_ignores_a_missing_mask_is_found_wrong(tmp_path, monkeypatch):
    name = "PRXTransformer2DModel"
    model, example = judge.CASES[name].model(name), judge.CASES[name].call(judge.EXAMPLES[0])

    def loaded(attention_mask, **others):
        return model(attention_mask=example["attention_mask"] if attention_mask is None else attention_mask, **others)

    monkeypatch.setattr(trt_attn, "export", lambda *_, **__: None)
    monkeypatch.setattr(judge, "_count_ops", lambda *_: None)
    for stand_in, is_wrong in ((model, False), (loaded, True)):
        monkeypatch.setattr(trt_attn, "load", lambda _, stand_in=stand_in: stand_in)
        assert judge.judge(name, tmp_path).is_wrong == is_wrong
