"""The passes for TensorRT: each fires where it should, keeps the values, and leaves near misses alone."""

import onnx
import onnx_ir as ir
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx_ir.tensor_adapters import TorchTensor, from_torch_dtype
from torch.nn.functional import gelu, linear, scaled_dot_product_attention

import trt_attn
from tests.backends.kernel_list import kernels_of
from tests.quantization.test_linear import forms, model_of, on_ort, tokens
from tests.seeded_models import seeded_flux
from trt_attn.backends.tensorrt.passes import optimized
from trt_attn.backends.tensorrt.passes.keep_batch_axis import keep_batch_axis
from trt_attn.backends.tensorrt.passes.separate_siblings import separate_siblings
from trt_attn.backends.tensorrt.passes.split_concat_products import split_concat_products
from trt_attn.backends.tensorrt.passes.unpack_inputs_at_once import unpack_inputs_at_once
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.migrations import move_scales_outside
from trt_attn.ops.accuracy import relative_error
from trt_attn.ops.nodes import new_model
from trt_attn.plugins.ort import session
from trt_attn.quantization.nodes import E4M3, FLOAT, TypedWriter
from trt_attn.sizes import Size

pytestmark = pytest.mark.slow


BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
MANY = {"tokens": 256}


class Block:
    """A FLUX single block around its attention, as a graph and in PyTorch. With a `rank`, its layers have LoRAs."""

    def __init__(self, width=16, hidden=64, dtype=BF16, rank=0):
        self.dtype, self.rank, self.width = dtype, rank, width
        self.generator, self.g = torch.Generator().manual_seed(width * hidden), TypedWriter("block")
        self.stored, self.layers, self.factors = [], {}, []
        shape = ["batch", "tokens", width]
        x, attended = inputs = [ir.val(name, from_torch_dtype(dtype), shape) for name in ("x", "attended")]
        self.packed = ir.val("lora/block", x.dtype)
        qkv, mlp = self.layer("qkv", x, 3 * width), self.g("Gelu", self.layer("mlp", x, hidden), approximate="tanh")
        self.joined = self.g("Concat", attended, mlp, axis=2)
        mlp.shape, self.joined.shape = (ir.Shape([*shape[:2], size]) for size in (hidden, width + hidden))
        y = self.g("Add", x, self.layer("out", self.joined, width))
        qkv.name, y.name, y.shape = "qkv", "y", x.shape
        self.packed.shape = ir.Shape([sum(factor.numel() for factor in self.factors)])
        inputs += [self.packed] * bool(rank)
        self.model = new_model(ir.Graph(inputs, [qkv, y], nodes=self.g.nodes, initializers=self.stored, name="block"))

    def random(self, *shape):
        return (torch.randn(shape, generator=self.generator) / shape[-1] ** 0.5).to(self.dtype)

    def layer(self, name, x, rows):
        g, columns = self.g, x.shape[-1]
        weight, bias = self.random(rows, columns), self.random(rows)
        for key, tensor in ((f"{name}.weight", weight), (f"{name}.bias", bias)):
            self.stored.append(ir.val(key, const_value=TorchTensor(tensor, key)))
        y, merged = g("MatMul", x, g("Transpose", self.stored[-2], perm=[1, 0])), weight.double()
        if self.rank:
            down, up = self.factor(self.rank, columns), self.factor(self.rank, rows)
            y = g("Add", y, g("MatMul", g("MatMul", x, g("Transpose", down, perm=[1, 0])), up))
            merged = merged + self.factors[-1].double().T @ self.factors[-2].double()
        self.layers[name] = merged, bias.double()
        y = g("Add", y, self.stored[-1])
        y.shape = ir.Shape([*x.shape[:2], rows])
        return y

    def factor(self, *shape):
        start = sum(factor.numel() for factor in self.factors)
        self.factors.append(self.random(*shape))
        return self.g("Reshape", self.g("Slice", self.packed, [start], [start + shape[0] * shape[1]]), list(shape))

    def errors(self, model, batch, length):
        x, attended = (self.random(batch, length, self.width) * self.width**0.5 for _ in range(2))
        feed = {"x": x, "attended": attended}
        feed |= {"lora/block": torch.cat([factor.flatten() for factor in self.factors])} if self.rank else {}
        found = session.run(session.create_session(model, threads=1), feed)
        mlp = gelu(linear(x.double(), *self.layers["mlp"]), approximate="tanh")
        y = x + linear(torch.cat([attended, mlp], 2), *self.layers["out"])
        return relative_error(found["qkv"], linear(x.double(), *self.layers["qkv"])), relative_error(found["y"], y)

    def profile(self, length=256, batches=(1, 1, 4)):
        shapes = [[batch, length, self.width] for batch in batches]
        return {"x": shapes, "attended": shapes}


def counts(graph, sizes=MANY):
    unpacked, split = unpack_inputs_at_once(graph), split_concat_products(graph)
    return unpacked, split, separate_siblings(graph, sizes), keep_batch_axis(graph, sizes)


@given(
    width=st.sampled_from([8, 16, 24]),
    hidden=st.sampled_from([40, 64]),
    dtype=st.sampled_from([BF16, FP16, FP32]),
    rank=st.sampled_from([0, 3, 4]),
    batch=st.integers(1, 3),
    length=st.integers(5, 40),
)
def test_the_values_are_pytorchs_at_any_size(width, hidden, dtype, rank, batch, length):
    block = Block(width, hidden, dtype, rank)
    before = list(block.model.graph)
    model = optimized(block.model, block.profile())
    assert list(block.model.graph) == before and len(model.graph) > len(before)
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    assert max(block.errors(model, batch, length)) < torch.finfo(dtype).eps * (4 if dtype == FP32 else 1)


@pytest.mark.parametrize(
    ("options", "sizes", "expected"),
    [
        ({}, MANY, (0, 1, 1, 3)),
        ({"rank": 4}, MANY, (1, 1, 4, 7)),
        ({"dtype": FP16}, MANY, (0, 0, 1, 2)),  # Half of the sum could overflow.
        ({"hidden": 16}, MANY, (0, 0, 1, 2)),  # The partial result is as wide as the part.
        ({}, {"tokens": 64}, (0, 1, 0, 0)),
        ({}, {"tokens": 257}, (0, 1, 0, 0)),  # Each sample would start a tile for one token.
        ({}, {}, (0, 1, 0, 0)),
    ],
)
def test_each_pass_fires_only_where_it_pays(options, sizes, expected):
    assert counts(Block(**options).model.graph, sizes) == expected


@pytest.mark.parametrize("miss", ["an output", "another reader", "another axis", "no activation"])
def test_a_concatenation_stays_if_splitting_would_be_wrong_or_save_nothing(miss):
    block = Block()
    graph, concat = block.model.graph, block.joined.producer()
    if miss == "an output":
        graph.outputs.append(block.joined)
    elif miss == "another reader":
        graph.append(ir.node("Neg", [block.joined]))
    elif miss == "another axis":
        concat.attributes["axis"] = ir.AttrInt64("axis", 1)
    else:
        concat.inputs[1].producer().op_type = "Softmax"
    assert split_concat_products(graph) == 0


def test_an_input_that_is_also_read_whole_is_not_unpacked():
    block = Block(rank=4)
    block.model.graph.append(ir.node("Neg", [block.packed]))
    assert unpack_inputs_at_once(block.model.graph) == 0


def test_a_product_that_is_read_in_parts_leaves_the_epilogue_to_its_sibling():
    block = Block()
    graph = block.model.graph
    graph.append(split := ir.node("Split", [graph.outputs.pop(0)], {"axis": 2, "num_outputs": 3}, num_outputs=3))
    graph.outputs.extend(split.outputs)
    assert counts(graph) == (0, 1, 1, 3)
    (flatten,) = (node for node in graph if node.op_type == "Flatten")
    assert flatten.successors()[0].inputs[1].producer().inputs[0].name == "qkv.weight"


@pytest.mark.parametrize("rank", [0, 16])
def test_tensorrt_then_runs_the_large_tensors_through_gemms_alone(tmp_path, rank):
    block = Block(512, 2048, rank=rank)
    profile = block.profile(1024, (2, 2, 2))

    def wide_copies(model):
        kernels = kernels_of(model, profile, tmp_path)
        others = [kernel for kernel in kernels if kernel.kind not in ("gemm", "runtime_fusion")]
        return [kernel.name for kernel in others if any(x.nbytes > 1 << 20 for x in kernel.outputs)]

    assert len(wide_copies(block.model)) >= 2
    assert wide_copies(optimized(block.model, profile)) == []


def tuned_for_many_tokens(model):
    sizes = {"batch": 1, "image_tokens": 1024, "text_tokens": 256}
    return {x.name: [[sizes.get(str(size), size) for size in x.shape]] * 3 for x in model.graph.inputs}


def feed_for(bundle, model, batch):
    generator, family = torch.Generator().manual_seed(0), bundle.manifest.family()
    given = family.example_inputs(Size(64, 48), batch, 5, generator)
    given = {name: x.bfloat16().float() for name, x in given.items()}
    feed = {x.name: given[x.name].to(BF16 if x.dtype != FLOAT else FP32) for x in model.graph.inputs if x.name in given}
    return given, feed


def sample_of(model, bundle, feed):
    return session.run(session.create_session(model, bundle.path, threads=1), feed)["sample"]


def test_a_whole_model_is_as_close_to_diffusers_as_before(shared_bundle):
    bundle = Bundle.open(shared_bundle)
    plain = bundle.load_model()
    model = optimized(plain, tuned_for_many_tokens(plain))
    assert counts(plain.graph.clone(), {"image_tokens": 1024, "text_tokens": 256, "tokens": 1280}) == (0, 2, 2, 25)
    given, feed = feed_for(bundle, model, 2)
    expected = seeded_flux().float()(**given).sample
    before, after = (relative_error(sample_of(graph, bundle, feed), expected) for graph in (plain, model))
    assert before != after < 1.1 * before


def test_quantised_gemms_keep_their_nodes_and_values(quantized):
    bundle = quantized("fp8")
    plain = bundle.load_model()
    model, (_, feed) = optimized(plain, tuned_for_many_tokens(plain)), feed_for(bundle, plain, 2)
    assert {linear.node for linear in bundle.manifest.linears()} <= {node.name for node in model.graph}
    assert len(model.graph) > len(plain.graph)  # The layers that stay in 16 bits are rewritten.
    assert relative_error(sample_of(model, bundle, feed), sample_of(plain, bundle, feed)) < torch.finfo(BF16).eps


def test_the_export_of_any_module_is_rewritten_too(tmp_path):
    class Parallel(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.mlp, self.out = torch.nn.Linear(16, 48), torch.nn.Linear(16, 64), torch.nn.Linear(80, 16)

        def forward(self, x):
            attended = scaled_dot_product_attention(*self.qkv(x).chunk(3, -1))
            return x + self.out(torch.cat([attended, gelu(self.mlp(x))], -1))

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        module, x = Parallel().eval(), torch.randn(2, 256, 16)
    bundle = Bundle.open(trt_attn.export(module, x, tmp_path / "bundle"))
    model = bundle.load_model()
    assert counts(model.graph, {}) == (0, 1, 1, 3)
    (found,) = session.run(session.create_session(model, bundle.path, threads=1), {"x": x}).values()
    assert relative_error(found, module(x).detach()) < 1e-6


def scales_inside(graph):
    """Of its FP8 Q and DQ nodes. None stands for one that is computed."""
    nodes = [node for node in graph if node.op_type in ("QuantizeLinear", "DequantizeLinear")]
    tensors = [ir.convenience.get_const_tensor(node.inputs[1]) for node in nodes]
    return {None if tensor is None else tensor.numpy().item() for tensor in tensors}


def with_one_scale(dtype):
    return [linear for linear in forms("fp8", dtype) if linear.weight.scales.ndim == 0]


def test_no_scale_of_a_checkpoint_is_exported_inside_q_or_dq():
    for layer in with_one_scale(BF16):
        graph = model_of(layer, tokens(0)).graph
        assert scales_inside(graph) == {2.0**-8, 2.0**-10}
        assert (
            graph.initializers["codes"].const_value.tobytes() == layer.weight.codes.view(torch.uint8).numpy().tobytes()
        )
        assert move_scales_outside(graph) == 0


def as_released(layer, x):
    """The graph that release 0.2.0 wrote for a layer with one scale for its weight and one for its input."""
    g, source = TypedWriter("layer"), ir.val("x", from_torch_dtype(x.dtype), ["batch", "tokens", 64])
    stored = [
        ir.val(name, const_value=TorchTensor(tensor, name))
        for name, tensor in {"layer.codes": layer.weight.codes, "layer.scales": layer.weight.scales}.items()
    ]
    zero, scale = g("Constant", value=TorchTensor(torch.zeros((), dtype=torch.float8_e4m3fn))), layer.weight.input_scale
    codes = g("QuantizeLinear", g.cast(source), scale, zero, dtype=E4M3)
    operands = g.cast(g("DequantizeLinear", codes, scale, zero, dtype=FLOAT), source.dtype)
    weight = g.cast(g("DequantizeLinear", *stored, dtype=FLOAT), source.dtype)
    y = g("MatMul", operands, g("Transpose", weight, perm=[1, 0]))
    y.name, y.shape = "y", ir.Shape(["batch", "tokens", 32])
    return new_model(ir.Graph([source], [y], nodes=g.nodes, initializers=stored, name="layer"))


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_an_earlier_bundles_fp8_layer_computes_what_a_new_one_does(dtype):
    layer, x = with_one_scale(dtype)[-1], tokens(0, dtype)
    released = as_released(layer, x)
    assert move_scales_outside(released.graph.clone()) == 1
    model = optimized(released, {})
    assert scales_inside(model.graph) == {2.0**-8, 2.0**-10}
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    found = session.run(session.create_session(model, threads=1), {"x": x})["y"]
    assert relative_error(found, on_ort(layer, x)) < torch.finfo(dtype).eps / 8
