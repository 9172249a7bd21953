"""`export --sparse-attention`: which calls become sparse, and which keys they are told are text."""

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as sdpa

import trt_attn
from trt_attn import TrtAttnError
from trt_attn.backends.ort import OrtCpu
from trt_attn.exporter.passes.locate_text import TextLocator
from trt_attn.formats.bundle import Bundle
from trt_attn.ops.accuracy import relative_error

pytestmark = pytest.mark.slow


class Layouts(nn.Module):
    """One attention for each way to lay out the tokens. `attend` is told where the text is."""

    def __init__(self, *names):
        super().__init__()
        self.names = names

    def forward(self, x, encoder_hidden_states, attend=lambda q, kv, text, **more: sdpa(q, kv, kv, **more)):
        image, text = x[:, None], encoder_hidden_states[:, None]
        images, texts = image.shape[2], text.shape[2]

        def joint(parts, span, change=lambda tokens: tokens, **more):
            tokens = change(torch.cat(parts, 2).sin())
            return attend(tokens, tokens, span, **more)

        calls = {
            "first": lambda: joint([text, image], (0, texts)),
            "last": lambda: joint([image, text], (images, images + texts)),
            "no text": lambda: joint([image + text.mean(2, keepdim=True)], (0, 0)),
            "cross": lambda: attend(image, text, None),
            "middle": lambda: joint([image, text, image], None),
            "flipped": lambda: joint([text, image], None, lambda tokens: tokens.flip(2)),
            "causal": lambda: joint([image], None, is_causal=True),
            "masked": lambda: joint([image], None, attn_mask=x @ x.mT),
        }
        return [calls[name]() for name in self.names]


def tokens(images, texts):
    return torch.randn(1, images, 8), torch.randn(1, texts, 8)


def test_each_layout_gets_its_text_keys_or_stays_dense_with_a_reason(tmp_path, caplog):
    module = Layouts("first", "last", "no text", "cross", "middle", "flipped", "causal", "masked")
    shapes = {1: "images"}, {1: "texts"}
    folder = trt_attn.export(module, tokens(20, 7), tmp_path / "bundle", dynamic_shapes=shapes, sparse_attention=True)
    assert list(Bundle.open(folder).manifest.left_dense.values()) == [
        "all its keys are text",
        "its text is neither first nor last",
        "the graph does not show which of its keys are text",
        "it is causal",
        "its mask differs between heads or queries",
    ]
    assert "The attention in Layouts#7 stays dense: it is causal." in caplog.text

    def told(q, kv, text, **more):
        if text is None:
            return sdpa(q, kv, kv, **more)
        qkv = (x.transpose(1, 2) for x in (q, kv, kv))
        return trt_attn.flash_attention(*qkv, sparsity=0.7, text_keys=text).transpose(1, 2)

    model, inputs = trt_attn.load(folder, sparsity=0.7), tokens(900, 150)
    ours, dense = model(*inputs), module(*inputs)
    assert max(map(relative_error, ours, module(*inputs, told))) < 1e-5
    assert min(map(relative_error, ours[:3], dense)) > 1e-2
    model.set_sparsity(0)
    assert max(map(relative_error, model(*inputs), dense)) < 1e-5


@pytest.mark.parametrize("name", ["prompt_ids", "y"])
def test_text_that_may_be_anywhere_leaves_attention_dense(name, tmp_path):
    class Joined(nn.Module):
        def forward(self, x, prompt_ids=None, y=None):
            joined = torch.cat([x, y], 1) if prompt_ids is None else torch.cat([x[0], prompt_ids])[None]
            return sdpa(joined, joined, joined)

    x, text = tokens(700, 9)
    example = {"x": x, name: text if name == "y" else text[0]}
    with pytest.raises(TrtAttnError, match="the graph does not show which of its keys are text"):
        trt_attn.export(Joined(), example, tmp_path / "bundle", sparse_attention=True)


def test_a_module_in_8_bits_passes_compare_which_shows_the_cost(tmp_path):
    options = {"precision": "fp8", "sparse_attention": True}
    folder = trt_attn.export(Layouts("first", "cross"), tokens(700, 9), tmp_path / "bundle", **options)
    report = trt_attn.compare(folder, sparsity=0.5)
    assert report.passed
    sparse, cross = report.attention
    assert sparse.skipped > 0.1 and cross.skipped is None and sparse.error > cross.error > 5e-3


def test_a_portable_export_says_that_it_gains_nothing_from_8_bits(tmp_path, caplog):
    trt_attn.export(Layouts("cross"), tokens(20, 7), tmp_path / "bundle", precision="int8", portable=True)
    assert "attention in int8, so it runs in fp32 and is no faster" in caplog.text
    assert OrtCpu(Bundle.open(tmp_path / "bundle"), None).lowers_attention


def test_an_export_that_would_be_wholly_dense_is_refused(tmp_path):
    with pytest.raises(TrtAttnError, match=r"No attention of Layouts can be sparse: in Layouts, it has only 27 tokens"):
        trt_attn.export(Layouts("first"), tokens(20, 7), tmp_path / "bundle", sparse_attention=True)
    with pytest.raises(TrtAttnError, match="Leave out --portable or --sparse-attention"):
        trt_attn.export(Layouts("first"), tokens(900, 7), tmp_path / "bundle", sparse_attention=True, portable=True)
    assert not (tmp_path / "bundle").exists()


@pytest.mark.parametrize("case", ["fill with controlnet", "flux2 dev", "flux3", "qwen edit", "wan"])
def test_the_families_have_their_text_first_or_apart(case, exported):
    graph = exported(case).shared_model.graph
    locator = TextLocator(graph, graph.inputs)
    for node in (node for node in graph if node.op_type == "FlashAttention"):
        runs = locator.runs(values := node.inputs[2])
        if case == "wan":
            assert locator.holds_text(values) == runs[0].is_text == ("attn2" in node.name) and len(runs) == 1
        elif "mode_blocks" in node.name:  # FLUX.3's, each for one stream
            assert [run.is_text for run in runs] == [locator.holds_text(values)] == [node.name.startswith("txt")]
        else:
            assert [run for run in runs if run.is_text] == [runs[0]] == [("text_tokens", True)]
