"""Blocks are traced once for each kind, and norm with RoPE is fused only where the op computes the same."""

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as sdpa

import trt_attn
from trt_attn.exporter.passes.fuse_norm_rope import fuse_norm_rope
from trt_attn.exporter.passes.random_values import given_values
from trt_attn.exporter.trace import export_program
from trt_attn.families.blocks import find_blocks
from trt_attn.formats.bundle import Bundle

pytestmark = pytest.mark.slow

HEADS, DIM = 2, 16
WIDTH = HEADS * DIM


def by_halves(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def first_half_only(x, cos, sin):
    return torch.cat([by_halves(x[..., : DIM // 2], cos, sin), x[..., DIM // 2 :]], -1)


def as_complex(x, cos, sin):
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * torch.complex(cos, sin)).flatten(-2)


def plain(x, weight):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-5) * weight


class Attention(nn.Module):
    def __init__(self, rotate=by_halves, norm=plain, kv_heads=HEADS):
        super().__init__()
        self.rotate, self.norm = rotate, norm
        self.q, self.k, self.v = (nn.Linear(WIDTH, heads * DIM) for heads in (HEADS, kv_heads, kv_heads))
        self.q_weight, self.k_weight = (nn.Parameter(torch.rand(DIM) + 0.5) for _ in "qk")

    def forward(self, x, cos, sin):
        q, k, v = (layer(x).unflatten(-1, (-1, DIM)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        q, k = self.rotate(self.norm(q, self.q_weight), cos, sin), self.rotate(self.norm(k, self.k_weight), cos, sin)
        k, v = (x.repeat_interleave(HEADS // x.shape[1], 1) for x in (k, v))
        return sdpa(q, k, v).transpose(1, 2).flatten(2)


def attention_inputs(pairs=DIM // 2, tokens=5):
    angles = torch.randn(tokens, pairs)
    return torch.randn(3, tokens, WIDTH), angles.cos(), angles.sin()


def fused_count(module, inputs, dynamic_shapes=None):
    program = export_program(module, (inputs, {}), dynamic_shapes)
    return fuse_norm_rope(program.graph, given_values(program, inputs, module.state_dict()), {}, {})


@pytest.mark.parametrize(
    ("settings", "pairs", "rope"),
    [
        ({"rotate": as_complex}, 8, "interleaved"),
        ({"rotate": first_half_only, "kv_heads": 1}, 4, "half"),
        ({"rotate": lambda x, *_: x, "norm": lambda x, weight: plain(x, 1 + weight)}, 8, "none"),
    ],
    ids=["complex pairs", "part of a head, and fewer key heads", "1 + weight, and no RoPE"],
)
def test_each_form_of_norm_and_rope_is_fused_and_gives_the_modules_result(tmp_path, settings, pairs, rope):
    module, inputs = Attention(**settings), attention_inputs(pairs)
    out = trt_attn.export(module, inputs, tmp_path / "out")
    norm, _ = Bundle.open(out).manifest.stages[0].ops
    assert (norm.op.rope, norm.op.num_kv_heads) == (rope, settings.get("kv_heads", HEADS))
    with torch.no_grad():
        torch.testing.assert_close(trt_attn.load(out)(*inputs), module(*inputs))


NEAR_MISSES = {
    "a layer norm": {"norm": lambda x, weight: plain(x - x.mean(-1, keepdim=True), weight)},
    "epsilon outside the root": {
        "norm": lambda x, weight: x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-5) * weight
    },
    "a further scale": {"norm": lambda x, weight: plain(x, weight) * 1.001},
    "a clamp": {"norm": lambda x, weight: plain(x, weight).clamp(-2, 2)},
    "a clamp that random numbers never reach": {"norm": lambda x, weight: plain(x.clamp(-8, 8), weight)},
    "rotated backwards": {"rotate": lambda x, cos, sin: by_halves(x, cos, sin).flip(-1)},
    "the last channels": {"rotate": lambda x, cos, sin: by_halves(x.roll(1, -1), cos, sin).roll(-1, -1)},
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_alone(name):
    assert fused_count(Attention(), attention_inputs()) == 1
    assert fused_count(Attention(**NEAR_MISSES[name]), attention_inputs()) == 0


def test_a_pair_that_is_left_is_counted_and_reported(tmp_path, caplog):
    caplog.set_level("INFO", "trt_attn")
    module = Attention(norm=lambda x, weight: nn.functional.layer_norm(x, [DIM], weight))
    fusion = Bundle.open(trt_attn.export(module, attention_inputs(), tmp_path / "out")).manifest.fusion
    reason = "the norm subtracts a mean, and the op's is RMSNorm"
    assert (fusion["FusedQKNormRope"], fusion["norm_rope_left"]) == (0, {"Attention": reason})
    assert f"The norm and RoPE of Attention stay standard ONNX: {reason}." in caplog.text


def in_place(x, cos, sin):
    """As LTX-2 does it."""
    halves, cos, sin = x.unflatten(-1, (2, -1)), cos.unsqueeze(-2), sin.unsqueeze(-2)
    out = halves * cos
    out[..., :1, :].addcmul_(-sin, halves[..., 1:, :])
    out[..., 1:, :].addcmul_(sin, halves[..., :1, :])
    return out.flatten(-2)


def by_matrices(x, cos, sin):
    matrices = torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2))
    return (matrices * x.unflatten(-1, (-1, 1, 2))).sum(-1).flatten(-2)


def from_token(start):
    def rotate(x, cos, sin):
        return torch.cat([x[:, :, :start], by_halves(x[:, :, start : start + 3], cos, sin), x[:, :, start + 3 :]], 2)

    return rotate


@pytest.mark.parametrize(
    ("rotate", "table", "count"),
    [
        (in_place, (3, HEADS, 5), 1),
        (by_matrices, (5,), 1),
        (from_token(0), (3,), 1),
        (from_token(2), (3,), 1),
        (from_token(1), (3,), 0),
    ],
    ids=["in place, for each head", "2 x 2 matrices", "the first tokens", "the last tokens", "those in the middle"],
)
def test_other_tables(rotate, table, count):
    angles = torch.randn(*table, DIM // 2)
    assert fused_count(Attention(rotate), (torch.randn(3, 5, WIDTH), angles.cos(), angles.sin())) == count


def test_a_factor_that_is_1_only_at_short_lengths_is_not_dropped():
    def count(factor):
        module = Attention(lambda x, *_: x * factor(x.shape[2]))
        return fused_count(module, attention_inputs(), ({1: torch.export.Dim.DYNAMIC}, None, None))

    assert count(lambda tokens: torch.ones(())) == 1
    assert count(lambda tokens: (torch.full((), tokens) / 64).clamp(min=1)) == 0
    assert count(lambda tokens: torch.sym_max(tokens // 64, 1)) == 0


def test_an_example_with_all_positions_at_0_still_shows_the_kind_of_rope(tmp_path):
    class FromPositions(Attention):
        def forward(self, x, positions):
            angles = positions[:, None] * 0.5 ** torch.arange(DIM // 2)
            return super().forward(x, angles.cos(), angles.sin())

    module, x = FromPositions(), torch.randn(3, 5, WIDTH)
    out = trt_attn.export(module, (x, torch.zeros(5, dtype=torch.int64)), tmp_path / "out")
    assert Bundle.open(out).manifest.stages[0].ops[0].op.rope == "half"
    with torch.no_grad():
        torch.testing.assert_close(trt_attn.load(out)(x, torch.arange(5)), module(x, torch.arange(5)))


def test_projections_whose_weights_are_computed_stay_apart():
    module = Attention()
    nn.utils.parametrize.register_parametrization(module.v, "weight", nn.Tanh())
    assert fused_count(module, attention_inputs()) == 0


def test_tables_that_the_caller_gives_are_not_assumed_to_repeat():
    def rotate(x, cos, sin):
        a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
        return x * cos + torch.stack([-b, a], -1).flatten(-2) * sin

    x, *tables = attention_inputs()
    assert fused_count(Attention(rotate), (x, *(table.repeat_interleave(2, -1) for table in tables))) == 0


class Block(nn.Module):
    runs = 0

    def __init__(self, index, change):
        super().__init__()
        self.attention, self.index, self.change = Attention(), index, change
        self.register_buffer("offset", torch.zeros(()), persistent=False)

    def forward(self, x, cos, sin, log):
        Block.runs += torch.compiler.is_exporting()
        return self.change(self, x + self.attention(x, cos, sin), log)


class Stack(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.blocks = nn.ModuleList(Block(index, change) for index in range(3))

    def forward(self, x, cos, sin):
        log, inner = [], []
        for block in self.blocks:
            inner.append(x := block(x, cos, sin, log))
        return x * sum(log, 1), inner[0]


def logged(block, x, log):
    log.append(x.mean())
    return x


def with_a_branch(block, x, _):
    return torch.cond(x.sum() > 0, lambda x, w: x * w[0], lambda x, w: x - w[1], (x, block.attention.q_weight))


def with_a_closure(block, x, _):
    return torch.cond(x.sum() > 0, lambda x: x * block.attention.q_weight[0], lambda x: x - 1, (x,))


@pytest.mark.parametrize(
    ("change", "traced", "stages"),
    [
        (lambda block, x, _: x, 1, 3),
        (lambda block, x, _: x / (1 + block.index // 2), 3, 3),
        (lambda block, x, _: x + block.offset, 2, 3),
        (with_a_branch, 1, 3),
        (with_a_closure, 4, 0),
        (logged, 4, 0),
    ],
    ids=[
        "an unread attribute",
        "an attribute that is read",
        "a constant",
        "a branch",
        "a branch that reads the block",
        "a side effect",
    ],
)
def test_blocks_are_traced_once_unless_they_compute_differently(tmp_path, monkeypatch, change, traced, stages):
    monkeypatch.setattr(Block, "runs", 0)
    module, inputs = Stack(change).eval(), attention_inputs()
    module.blocks[2].offset += change.__code__.co_names == ("offset",)
    out = trt_attn.export(module, inputs, tmp_path / "out")
    assert Block.runs == traced
    manifest = Bundle.open(out).manifest
    assert sum(stage.kind == "block" for stage in manifest.stages) == stages
    assert (manifest.fusion["FusedQKNormRope"], manifest.fusion["FlashAttention"]) == (3, 3)
    with torch.no_grad():
        torch.testing.assert_close(trt_attn.load(out)(*inputs), module(*inputs))


def test_a_block_that_no_output_needs_is_left_out(tmp_path):
    class Inner(Stack):
        def forward(self, *inputs):
            return super().forward(*inputs)[1]

    bundle = Bundle.open(trt_attn.export(Inner(lambda block, x, _: x), attention_inputs(), tmp_path / "out"))
    assert [stage.path for stage in bundle.manifest.stages if stage.kind == "block"] == ["blocks.0"]
    assert not any(name.startswith(("blocks.1", "blocks.2")) for name in bundle.load_model().graph.initializers)


def test_an_embedders_list_of_small_layers_holds_no_block():
    model = Stack(None)
    model.embedders = nn.ModuleList([nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))])
    assert list(find_blocks(model)) == ["blocks.0", "blocks.1", "blocks.2"]
