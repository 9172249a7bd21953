"""Replaces a linear layer's product in the assembled graph with quantised ones, and writes their weights."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import from_torch_dtype
from torch import Tensor

from trt_attn.exporter.checkpoint import Checkpoint
from trt_attn.exporter.passes.join_weights import joined_name
from trt_attn.exporter.passes.lift_weights import products_of
from trt_attn.exporter.passes.quantize_weight import Rows, calibrated, quantize_weight, stored_weight
from trt_attn.exporter.weights_file import WeightsFile
from trt_attn.formats.manifest import UNQUANTIZED, LinearRecord
from trt_attn.ops import dtypes
from trt_attn.ops.nodes import numbered
from trt_attn.quantization import QuantizedWeight, numbers
from trt_attn.quantization.linear import QuantizedLinear
from trt_attn.quantization.nodes import CODES, TypedWriter, tensors_of, write_product


class LinearQuantizer:
    def __init__(
        self,
        graph: ir.Graph,
        checkpoint: Checkpoint,
        file: WeightsFile,
        formats: Mapping[str, str],
        input_amax: Mapping[str, Tensor],
    ) -> None:
        """`formats` and `input_amax` are by the path of each layer."""
        self.graph, self.checkpoint, self.file = graph, checkpoint, file
        self.formats, self.input_amax = formats, input_amax

    def wants(self, keys: Sequence[str]) -> bool:
        """Whether the weight that joins those tensors of the checkpoint has a layer to quantise."""
        return any(self.formats.get(key.removesuffix(".weight"), UNQUANTIZED) != UNQUANTIZED for key in keys)

    def replace(self, weight: ir.Value, keys: Sequence[str]) -> list[LinearRecord]:
        """Joined layers stay one GEMM where they can. Returns a record of each quantised one, at its last call."""
        assert weight.dtype is not None
        layers, dtype = [key.removesuffix(".weight") for key in keys], dtypes.TORCH[dtypes.name_of(weight.dtype)]
        products = products_of(weight)
        parts: list[list[ir.Value]] = [[] for _ in products]
        records = {}
        for rows, linear, kept in self._gemms(layers, dtype):
            name = joined_name(rows.layers)
            if linear is None:
                plain = self._store(f"{name}.weight", weight.dtype, rows.shape, (chunk.to(dtype) for chunk in rows))
            else:
                tensors = self._initializers(name, linear)
            for index, product in enumerate(products):
                g = TypedWriter(f"{numbered(name, index)}/{self.formats[rows.layers[0]]}")
                x, shape = product.inputs[0], product.outputs[0].shape
                assert x is not None and shape is not None
                if linear is None:
                    y = g("MatMul", x, g("Transpose", plain, perm=[1, 0]))
                else:
                    y, gemm = write_product(g, x, linear, tensors)
                    records[name] = _record(rows.layers, linear, kept, x, y, gemm)
                y.shape = ir.Shape([*shape[:-1], rows.shape[0]])
                self.graph.insert_before(product, g.nodes)
                parts[index].append(y)
        readers = {*weight.consumers(), *products}
        for product, results in zip(products, parts, strict=True):
            self._join(product, results)
        self.graph.remove(readers, safe=True)
        return list(records.values())

    def _join(self, product: ir.Node, results: Sequence[ir.Value]) -> None:
        """Give the product's readers `results`, side by side and with its bias."""
        g, old, bias = TypedWriter(str(product.name)), product.outputs[0], product.inputs[2:]
        new = g("Concat", *results, axis=-1) if len(results) > 1 else results[0]
        # The old value's name may be in the manifest, and so may the new one's.
        new = g("Add", new, bias[0]) if bias else g("Identity", new)
        self.graph.insert_before(product, g.nodes)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        new.name, new.shape = old.name, old.shape

    def _gemms(self, layers: Sequence[str], dtype: torch.dtype) -> Iterator[tuple[Rows, QuantizedLinear | None, bool]]:
        """For each, its layers, what it computes unless that is plain, and whether the codes are the checkpoint's."""

        def kind(layer: str) -> tuple[str, bool]:
            return self.formats[layer], self.checkpoint.stored_format(f"{layer}.weight") == self.formats[layer]

        for (format, kept), run in groupby(layers, kind):
            rows = Rows(self.checkpoint, list(run), dtype)
            amax = self.input_amax.get(rows.layers[0])  # They share their input.
            if not kept:
                yield rows, None if format == UNQUANTIZED else quantize_weight(rows, format, amax), False
                continue
            groups: list[dict[str, QuantizedWeight]] = []
            for layer in rows.layers:
                own = stored_weight(self.checkpoint, layer, format)
                assert own is not None
                own = calibrated(own, amax)
                if not (groups and all(map(own.joins, groups[-1].values()))):
                    groups.append({})
                groups[-1][layer] = own
            for group in groups:
                joined = QuantizedWeight.cat(list(group.values()))
                yield Rows(self.checkpoint, list(group), dtype), QuantizedLinear(joined, dtype), True

    def _initializers(self, name: str, linear: QuantizedLinear) -> dict[str, ir.Value]:
        weight, values = linear.weight, {}
        for key, x in tensors_of(linear).items():
            dtype, shape = (
                (CODES[weight.format], weight.shape) if key == "codes" else (from_torch_dtype(x.dtype), x.shape)
            )
            values[key] = self._store(f"{name}.{key}", dtype, shape, [x])
        if weight.rotation:
            shared, matrix = f"hadamard_{weight.rotation}", numbers.hadamard(weight.rotation).to(linear.dtype)
            if shared not in self.graph.initializers:
                self._store(shared, from_torch_dtype(linear.dtype), matrix.shape, [matrix])
            values["rotation"] = self.graph.initializers[shared]
        return values

    def _store(self, name: str, dtype: ir.DataType, shape: Sequence[int], chunks: Iterable[Tensor]) -> ir.Value:
        value = ir.val(name, const_value=self.file.add(name, dtype, shape, chunks))
        self.graph.register_initializer(value)
        return value


def _record(
    layers: Sequence[str], linear: QuantizedLinear, kept: bool, x: ir.Value, y: ir.Value, gemm: ir.Value
) -> LinearRecord:
    weight, node = linear.weight, gemm.producer()
    assert node is not None
    return LinearRecord(
        path=joined_name(layers),
        layers=list(layers),
        format=weight.format,
        from_checkpoint=kept,
        input_scale=weight.input_scale,
        smoothed=weight.pre_quant_scale is not None,
        rotation=weight.rotation,
        rank=len(linear.low_rank.down) if linear.low_rank else 0,
        node=str(node.name),
        input=str(x.name),
        output=str(y.name),
    )
