"""The steps that every export shares, from a trace to the bundle's files."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import onnx_ir as ir
import torch
from torch import Tensor, nn

from trt_attn import progress
from trt_attn.errors import InputError
from trt_attn.exporter.assembly import assemble
from trt_attn.exporter.checkpoint import Checkpoint
from trt_attn.exporter.layer_formats import summary
from trt_attn.exporter.passes.add_lora_inputs import add_lora_inputs
from trt_attn.exporter.passes.lift_weights import products_of
from trt_attn.exporter.passes.quantize_linears import LinearQuantizer
from trt_attn.exporter.passes.sparsify_attention import sparsify_attention
from trt_attn.exporter.stages import inputs_of
from trt_attn.exporter.trace import Trace
from trt_attn.exporter.weights_file import WeightsFile
from trt_attn.formats import bundle, digests
from trt_attn.formats.manifest import UNQUANTIZED, Digests, ExportOptions, LinearRecord, Manifest, Source
from trt_attn.formats.schema import TensorSpec
from trt_attn.ops import FlashAttention, SparseAttention, dtypes, lowering
from trt_attn.ops.contract import MODULE_OPS
from trt_attn.ops.nodes import fused_nodes, new_model, spec_of, unnumbered

log = logging.getLogger(__name__)

Chunks = Callable[[str, torch.dtype], Iterable[Tensor]]  # gives a weight's rows in order, by its name
_LARGEST_INLINE = 1 << 16  # bytes of a constant that stays in model.onnx


class BundleWriter:
    """Holds the assembled graph. `write_graph` and then `write_manifest` fill `folder`."""

    def __init__(self, traced: Trace, module: nn.Module, precisions: Mapping[str, str], folder: Path) -> None:
        """`precisions` replaces the traced precision in the modules that it names, and in those inside them."""
        self.module, self.folder = module, folder
        self._staged = assemble(traced, type(module).__name__, precisions)
        self.graph, self.unfused = self._staged.graph, self._staged.unfused
        self.stages = self._staged.records()
        graph_inputs = [value for value in self.graph.inputs if value not in self._staged.weights]
        self.inputs = {str(value.name): TensorSpec.of(spec_of(value)) for value in graph_inputs}
        self.ops = [op for stage in self.stages for op in stage.ops]
        self.attention_dtypes = [spec_of(node.outputs[0]).dtype for node in fused_nodes(self.graph)]
        calls = [op.path for op in self.ops if op.op_type == FlashAttention.__name__]
        self._attention_calls = [*calls, *self.unfused]
        self._fusion: dict[str, int | dict[str, str]]
        self._fusion = {op_type: sum(op.op_type == op_type for op in self.ops) for op_type in MODULE_OPS}
        counts = " and ".join(f"{self._fusion[op_type]} {op_type}" for op_type in MODULE_OPS)
        log.info("Fused %d of %d attention calls: %s nodes.", len(calls), len(self._attention_calls), counts)
        for path, reason in self.unfused.items():
            log.warning("Left the attention in %s unfused: %s.", path, reason)
        for paths, reason in _by_reason(self._staged.norm_rope_left):
            log.info("The norm and RoPE of %s stay standard ONNX: %s.", paths, reason)

    def make_sparse(self) -> None:
        """Replace self-attention by SparseAttention, and say why any call stays dense."""
        inputs = [value for value in self.graph.inputs if value not in self._staged.weights]
        is_whole = not getattr(self.module, "is_run_of_blocks", False)
        self.stages, dense = sparsify_attention(self.graph, inputs, self.stages, is_whole)
        self.left_dense = dense
        count = sum(op.op_type == SparseAttention.__name__ for stage in self.stages for op in stage.ops)
        self._fusion |= {FlashAttention.__name__: len(dense), SparseAttention.__name__: count, "left_dense": dense}
        log.info("Made %d of %d attention calls sparse.", count, len(self._attention_calls))
        for calls, reason in _by_reason(dense):
            log.warning("The attention in %s stays dense: %s.", calls, reason)

    def formats_in_graph(self, formats: Mapping[str, str]) -> dict[str, str]:
        """`formats`, for the layers that the graph runs. Raises InputError for one that cannot be quantised."""
        weights = {key.removesuffix(".weight"): weight for weight, keys in self._staged.weights.items() for key in keys}
        used = {path: format for path, format in formats.items() if path in weights}
        if shared := [path for path in used if used[path] != UNQUANTIZED and not products_of(weights[path])]:
            raise InputError(
                f"The model also uses the weight of {shared[0]} in another way. Add --quantize {shared[0]}=none."
            )
        return used

    def write_graph(
        self,
        options: ExportOptions,
        chunks: Chunks,
        checkpoint: Checkpoint | None = None,
        input_amax: Mapping[str, Tensor] | None = None,
    ) -> None:
        """Write the graph and stream its weights. Quantised layers need `checkpoint`, and may have `input_amax`."""
        weights = self._weights_by_stage()
        if rank := options.max_lora_rank:
            names = list(self.module.state_dict())
            used = {key for keys in self._staged.weights.values() for key in keys}
            for index, stage in enumerate(self.stages):
                own = (key for key in names if key.startswith(f"{stage.path}."))
                unused = [key for key in own if key not in used]
                slots = add_lora_inputs(
                    self.graph, stage.path, weights[index], self.module, options.dtype, rank, unused
                )
                self.stages[index] = stage.model_copy(update={"lora": slots}) if slots else stage
        if options.portable:
            log.warning(lowering.NOTICE, lowering.lower(new_model(self.graph)))
            lowering.warn_of_lost_8_bits((record.op for record in self.ops), options.dtype)
        total = sum(_bytes_of(weight) for weight in self._staged.weights)
        with (
            WeightsFile.create(self.folder / bundle.WEIGHTS) as file,
            progress.task("Writing weights", total) as advance,
        ):
            quantizer = checkpoint and LinearQuantizer(self.graph, checkpoint, file, options.quantize, input_amax or {})
            for index, stage in enumerate(self.stages):
                linears: list[LinearRecord] = []
                for weight, keys in weights[index].items():
                    self.graph.inputs.remove(weight)
                    if quantizer and quantizer.wants(keys):
                        linears += quantizer.replace(weight, keys)
                    else:
                        self._store(weight, keys, chunks, file)
                    advance(_bytes_of(weight))
                self.stages[index] = stage.model_copy(update={"linears": linears}) if linears else stage
            self._store_large_constants(file)
        ir.save(new_model(self.graph), self.folder / bundle.GRAPH)
        self._weights_bytes, self._weights_digest = file.size, file.hasher.hexdigest()

    def write_manifest(self, source: Source, options: ExportOptions, patch: int = 1) -> None:
        calls = self._attention_calls  # A family counts its attention modules, and any other model its calls.
        attentions = {unnumbered(path)[0] for path in calls} if source.family else calls
        left = {"left": self.unfused} | ({"norm_rope_left": pairs} if (pairs := self._staged.norm_rope_left) else {})
        manifest = Manifest(
            source=source,
            options=options,
            inputs=self.inputs,
            patch=patch,
            fusion={"attention_modules": len(attentions), **self._fusion, **left},
            stages=self.stages,
            weights_bytes=self._weights_bytes,
            xxh128=Digests(graph=digests.of_file(self.folder / bundle.GRAPH), weights=self._weights_digest),
        )
        (self.folder / bundle.MANIFEST).write_text(manifest.to_json())
        if options.quantize:
            _report_linears(manifest)

    def _weights_by_stage(self) -> list[dict[ir.Value, tuple[str, ...]]]:
        """Each weight goes with the first stage that reads it."""
        left = dict(self._staged.weights)
        stages = filter(None, self._staged.nodes_by_stage().values())
        return [
            {value: left.pop(value) for node in nodes for value in inputs_of(node) if value in left} for nodes in stages
        ]

    def _store(self, weight: ir.Value, keys: tuple[str, ...], chunks: Chunks, file: WeightsFile) -> None:
        assert weight.dtype is not None and weight.shape is not None
        dtype = dtypes.to_torch(dtypes.name_of(weight.dtype))
        rows = (chunk for key in keys for chunk in chunks(key, dtype))
        weight.const_value = file.add(str(weight.name), weight.dtype, weight.shape, rows)
        self.graph.register_initializer(weight)

    def _store_large_constants(self, file: WeightsFile) -> None:
        for name, value in self.graph.initializers.items():
            tensor = value.const_value
            if tensor is not None and not isinstance(tensor, ir.ExternalTensor) and tensor.nbytes > _LARGEST_INLINE:
                data = torch.frombuffer(bytearray(tensor.tobytes()), dtype=torch.uint8)
                value.const_value = file.add(name, tensor.dtype, tensor.shape, [data])


def _bytes_of(weight: ir.Value) -> int:
    assert weight.dtype is not None and weight.shape is not None
    return int(weight.dtype.itemsize * torch.Size(weight.shape.numpy()).numel())


def _by_reason(left: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Each distinct reason, after a short name for the calls that have it."""
    for reason in dict.fromkeys(left.values()):
        paths = [path for path in left if left[path] == reason]
        yield paths[0] + (f" and {len(paths) - 1} more" if paths[1:] else ""), reason


def _report_linears(manifest: Manifest) -> None:
    linears, options = manifest.linears(), manifest.options
    log.info("%s", summary(options.quantize, options.dtype))
    if kept := sum(len(each.layers) for each in linears if each.from_checkpoint):
        log.info("%d keep the checkpoint's own codes and scales.", kept)
    by_token = [layer for each in linears if each.input_scale is None for layer in each.layers]
    constant = sum(len(each.layers) for each in linears) - len(by_token)
    log.info("The activations of %d are scaled per token, and of %d by a constant.", len(by_token), constant)
    if by_token and options.calibration_calls:
        log.warning(
            "Calibration does not apply where the input is rotated, all zero or never seen, as in %s.", by_token[0]
        )
