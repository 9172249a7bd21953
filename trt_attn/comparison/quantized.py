"""PyTorch with a bundle's quantisation, and the check of the bundle's codes and scales."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import to_torch_dtype
from torch import Tensor, nn

from trt_attn.comparison.eight_bit import EightBitAttention, coarsest_precision
from trt_attn.comparison.weights import Difference, opened, row_distances
from trt_attn.errors import InputError
from trt_attn.exporter.checkpoint import Checkpoint
from trt_attn.exporter.passes.quantize_weight import Rows, follows_from, quantize_rest, stored_weight
from trt_attn.exporter.pytorch_model import ModelSource, StreamedModel
from trt_attn.formats.bundle import GRAPH, Bundle
from trt_attn.formats.manifest import LinearRecord
from trt_attn.ops import dtypes
from trt_attn.ops.nodes import unnumbered
from trt_attn.quantization import QuantizedWeight
from trt_attn.quantization.linear import QuantizedLinear
from trt_attn.quantization.nodes import E2M1, TENSORS, linear_of

_CHUNK = 1 << 20  # elements that are widened at a time


class QuantizedLayers:
    """Each quantised GEMM in two ways: as the bundle stores it, and as it follows from the checkpoint."""

    def __init__(self, bundle: Bundle, graph: ir.Graph, checkpoint: Checkpoint) -> None:
        self.bundle, self.graph, self.checkpoint = bundle, graph, checkpoint
        self.dtype = dtypes.TORCH[bundle.manifest.options.dtype]
        self.in_blocks = {stage.path: stage.linears for stage in bundle.manifest.stages if stage.kind == "block"}
        self.outside = [linear for stage in bundle.manifest.stages if stage.kind != "block" for linear in stage.linears]
        self._expected: dict[str, QuantizedLinear] = {}

    def stored(self, record: LinearRecord) -> QuantizedLinear | None:
        """The layer as the bundle stores it. None if its tensors do not make a layer."""
        try:
            return linear_of(self._tensors(record), record.format, self.dtype, record.input_scale, record.rotation)
        except (KeyError, ValueError):
            return None

    def expected(self, record: LinearRecord) -> QuantizedLinear:
        """The layer that the checkpoint implies. Only the constant scale, smoothing and branch come from the bundle."""
        if record.path not in self._expected:
            linear = self._from_checkpoint(record) if record.from_checkpoint else self._quantized_again(record)
            self._expected[record.path] = replace(linear, weight=replace(linear.weight, input_scale=record.input_scale))
        return self._expected[record.path]

    def keep_only(self, block: str) -> None:
        """Free what `expected` has made for any other block."""
        wanted = {record.path for record in (*self.outside, *self.in_blocks.get(block, ()))}
        self._expected = {path: linear for path, linear in self._expected.items() if path in wanted}

    def by_layer(self, record: LinearRecord, linear: QuantizedLinear) -> dict[str, QuantizedLinear]:
        parts, start = {}, 0
        for layer in record.layers:
            stop = start + self.checkpoint.tensors[f"{layer}.weight"].shape[0]
            parts[layer] = linear.rows(start, stop)
            start = stop
        return parts

    def differences(self, record: LinearRecord) -> Iterator[Difference]:
        """Yield, for each layer in `record`, the row of the bundle's weight that is farthest from the expected row."""
        stored, expected = self.stored(record), self.expected(record)
        if stored is None or stored.weight.shape != expected.weight.shape:
            yield Difference(f"{record.layers[0]}.weight", error=math.inf)
            return
        theirs = self.by_layer(record, expected)
        for layer, ours in self.by_layer(record, stored).items():
            errors, step = [], max(1, _CHUNK // ours.weight.shape[1])
            for start in range(0, ours.weight.shape[0], step):
                actual, wanted = (linear.rows(start, start + step).dequantize() for linear in (ours, theirs[layer]))
                errors.append(row_distances(actual, wanted))
            worst = torch.cat(errors).max(0)
            yield Difference(f"{layer}.weight", int(worst.indices), worst.values.item())

    def _from_checkpoint(self, record: LinearRecord) -> QuantizedLinear:
        parts = [weight for layer in record.layers if (weight := stored_weight(self.checkpoint, layer, record.format))]
        parts = [replace(part, input_scale=None) for part in parts]
        if len(parts) < len(record.layers) or not all(map(parts[0].joins, parts)):
            raise InputError(
                f"The bundle has a checkpoint's own {record.format} codes for {record.path}, which "
                f"{self.checkpoint.path} lacks. Pass the bundle's own checkpoint as --source."
            )
        return QuantizedLinear(QuantizedWeight.cat(parts), self.dtype)

    def _quantized_again(self, record: LinearRecord) -> QuantizedLinear:
        rows, choices = Rows(self.checkpoint, record.layers, self.dtype), self.stored(record)
        if choices is None or choices.weight.shape != rows.shape:
            raise InputError(f"The tensors of {record.path} in {GRAPH} do not make a layer. Export the model again.")
        # PEFT's merge, or another machine's, may differ in the last bit, and a value near a tie then gets another code.
        if any(f"{layer}.weight" in self.checkpoint.updates for layer in rows.layers) and follows_from(rows, choices):
            return choices
        return quantize_rest(rows, record.format, choices.weight.pre_quant_scale, choices.low_rank)

    def _tensors(self, record: LinearRecord) -> dict[str, Tensor]:
        tensors = {}
        for key in TENSORS:
            if (value := self.graph.initializers.get(f"{record.path}.{key}")) is None:
                continue
            tensor = value.const_value
            assert tensor is not None
            with opened(tensor, self.bundle.path) as file:
                data = torch.frombuffer(bytearray(file.read(tensor.nbytes)), dtype=torch.uint8)
                shape = tensor.shape.numpy()
            is_packed = tensor.dtype == E2M1
            tensors[key] = data.view(shape[0], -1) if is_packed else data.view(to_torch_dtype(tensor.dtype)).view(shape)
        return tensors


@contextmanager
def simulated(model: nn.Module, linears: Mapping[str, QuantizedLinear]) -> Iterator[None]:
    """Within this context, the layers at the paths in `linears` compute as their quantised forms do."""
    _simulate(model, linears)
    try:
        yield
    finally:
        for path in linears:
            del model.get_submodule(path).forward


def _simulate(model: nn.Module, linears: Mapping[str, QuantizedLinear]) -> None:
    def forward(module: Any, linear: QuantizedLinear, x: Tensor) -> Tensor:
        return linear(x) if module.bias is None else linear(x) + module.bias

    for path, linear in linears.items():
        module = model.get_submodule(path)
        module.forward = partial(forward, module, linear)


class SimulatedModel(StreamedModel):
    """The diffusers model, with the bundle's quantised layers as `expected` has them.

    In the bundle's own dtype, it also has the rounding of any 8-bit attention.
    """

    def __init__(self, layers: QuantizedLayers, source: ModelSource, dtype: torch.dtype) -> None:
        super().__init__(layers.checkpoint, source, dtype)
        self.layers = layers
        self._block: str | None = None  # the one that is loaded
        self.inputs: dict[str, Tensor] = {}  # the latest input of each loaded GEMM, by its path
        _simulate(self.model, self._expected(layers.outside))
        for record in layers.bundle.manifest.linears():
            self.model.get_submodule(record.layers[0]).register_forward_pre_hook(partial(self._keep, record.path))

    @contextmanager
    def loaded(self, path: str) -> Iterator[nn.Module]:
        self.layers.keep_only(path)
        self.inputs = {
            record.path: self.inputs[record.path] for record in self.layers.outside if record.path in self.inputs
        }
        with super().loaded(path) as block, simulated(self.model, self._expected(self.layers.in_blocks.get(path, ()))):
            self._block = path
            try:
                yield block
            finally:
                self._block = None

    @contextmanager
    def arithmetic(self) -> Iterator[None]:
        stages = self.layers.bundle.manifest.stages
        own = (
            stage for stage in stages if (unnumbered(stage.path)[0] if stage.kind == "block" else None) == self._block
        )
        precision = coarsest_precision(own) if self.dtype == self.layers.dtype else None
        with super().arithmetic(), EightBitAttention(precision, self.dtype) if precision else nullcontext():
            yield

    def _expected(self, records: Iterable[LinearRecord]) -> dict[str, QuantizedLinear]:
        layers = self.layers
        return {
            path: linear
            for record in records
            for path, linear in layers.by_layer(record, layers.expected(record)).items()
        }

    def _keep(self, path: str, _: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        if arguments[0].dtype == self.layers.dtype:  # Only the baseline's inputs are checked.
            self.inputs[path] = arguments[0].cpu()
