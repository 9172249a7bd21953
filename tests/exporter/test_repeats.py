"""A block is repeated only where that gives the module's own result."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import trt_attn
from trt_attn.exporter.trace import export_program
from trt_attn.exporter.trace.blocks import BlockMarker
from trt_attn.formats.bundle import Bundle

pytestmark = pytest.mark.slow

WIDTH = 8


class Block(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.finish = finish

    def forward(self, x, other=None):
        return self.finish(self, self.c(self.a(x) * self.b(x).sigmoid()) + x, x is other)


def in_turn(model, x):
    for block in model.blocks:
        x = block(x)
    return x


class Stack(nn.Module):
    def __init__(self, run=in_turn, finish=lambda block, x, _: x):
        super().__init__()
        self.blocks, self.run = nn.ModuleList(Block(finish) for _ in range(3)), run

    def forward(self, x):
        return self.run(self, x)


def on_two_lengths():
    return Stack(lambda model, x: torch.cat([in_turn(model, x), in_turn(model, x[:, :2])], 1))


def with_a_layer_called_outside():
    return Stack(lambda model, x: in_turn(model, model.blocks[0].a(x)))


def with_tied_weights():
    model = Stack()
    model.blocks[1].a.weight = model.blocks[0].a.weight
    return model


def with_one_block_twice():
    model = Stack()
    model.blocks[1] = model.blocks[0]
    return model


def with_a_shared_layer_beside_one_that_differs():
    model, shared = Stack(finish=lambda block, x, _: block.own(block.shared(x))), nn.Linear(WIDTH, WIDTH)
    for index, block in enumerate(model.blocks):
        block.shared, block.own = shared, nn.LeakyReLU(index / 4)
    return model


def with_a_borrowed_layer():
    model = Stack(finish=lambda block, x, _: block.borrowed[0](x))
    for block in model.blocks:
        block.borrowed = [model.blocks[0].a]
    return model


def with_a_patched_forward():
    model = Stack()
    model.blocks[1].forward = partial(lambda block, x: 2 * Block.forward(block, x), model.blocks[1])
    return model


def with_a_hook_that_knows_its_layer():
    model, scales = Stack(), {}

    def scaled(layer, _, result):
        return result * scales[layer]

    for index, block in enumerate(model.blocks):
        scales[block.c] = 1.0 + index
        block.c.register_forward_hook(scaled)
    return model


def with_a_shared_object_that_changes():
    def run(model, x):
        for index, block in enumerate(model.blocks):
            block.shared.scale = 1.0 + index
            x = block(x)
        return x

    model, shared = Stack(run, lambda block, x, _: x * block.shared.scale), SimpleNamespace()
    for block in model.blocks:
        block.shared = shared
    return model


def with_a_stored_result():
    def store(block, x, _):
        block.stored = x.mean()
        return x

    model = Stack(lambda model, x: in_turn(model, x) + model.blocks[-1].stored, store)
    for block in model.blocks:
        block.stored = 0.0
    return model


def with_one_tensor_as_two_arguments():
    def run(model, x):
        return model.blocks[1](y := model.blocks[0](x, x), x) + y

    return Stack(run, lambda block, x, is_same: -x if is_same else x)


def with_sizes_from_data():
    def run(model, x):
        results = [block(x) for block in model.blocks]
        return torch.stack([y.sum() / y.shape[0] for y in results])

    return Stack(run, lambda block, x, _: x[x > 0])


def with_the_first_result_unused():
    return Stack(lambda model, x: [block(x) for block in model.blocks][-1])


def with_a_view_of_a_repeated_projection():
    return Stack(lambda model, x: model.blocks[0].a(x[:, :1].expand_as(x)).view(10, WIDTH))


def with_weights_joined_across_depths():
    model = Stack(lambda model, x: x @ torch.cat([model.extra, model.blocks[0].a.weight]).T)
    model.extra = nn.Parameter(torch.randn(2, WIDTH))
    return model


@pytest.mark.parametrize(
    ("make", "blocks"),
    [
        (on_two_lengths, 6),
        (with_a_layer_called_outside, 3),
        (with_tied_weights, 3),
        (with_one_block_twice, 3),
        (with_a_shared_layer_beside_one_that_differs, 3),
        (with_a_borrowed_layer, 3),
        (with_a_patched_forward, 3),
        (with_a_hook_that_knows_its_layer, 3),
        (with_a_shared_object_that_changes, 3),
        (with_a_stored_result, 0),
        (with_one_tensor_as_two_arguments, 2),
        (with_sizes_from_data, 0),
        (with_the_first_result_unused, 0),
        (with_a_view_of_a_repeated_projection, 0),
        (with_weights_joined_across_depths, 0),
    ],
)
def test_the_bundle_gives_the_modules_result(tmp_path, make, blocks):
    module, x = make().eval(), torch.randn(2, 5, WIDTH)
    out = trt_attn.export(module, x, tmp_path / "out")
    with torch.no_grad():
        torch.testing.assert_close(trt_attn.load(out)(x := torch.randn_like(x)), module(x))
    assert sum(stage.kind == "block" for stage in Bundle.open(out).manifest.stages) == blocks


def test_blocks_with_equal_partial_functions_are_of_one_kind():
    model = Stack(finish=lambda block, x, _: block.activation(x))
    for block, approximate in zip(model.blocks, ("tanh", "tanh", "none"), strict=True):
        block.activation = partial(nn.functional.gelu, approximate=approximate)
    marker = BlockMarker(model, model.state_dict())
    with marker.marking():
        export_program(model, ((torch.randn(2, 5, WIDTH),), {}), None)
    assert [call.template for call in marker.calls] == [None, marker.calls[0], None]


def test_blocks_that_read_a_changing_global_are_refused(tmp_path):
    state = {}

    def run(model, x):
        for state["index"], block in enumerate(model.blocks):
            x = block(x)
        return x

    model = Stack(run, lambda block, x, _: x * (1 + state["index"])).eval()
    with pytest.raises(trt_attn.TrtAttnError, match="differs from PyTorch's.*such as a global variable"):
        trt_attn.export(model, torch.randn(2, 3, WIDTH), tmp_path / "out")
