"""Checks the bundle of any module: each fused op against float64, and the outputs against PyTorch's."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from trt_attn import progress
from trt_attn.backends.base import Backend
from trt_attn.backends.signature import measure_module
from trt_attn.comparison.eight_bit import with_8_bit_rounding
from trt_attn.comparison.graph_comparator import GraphComparator
from trt_attn.comparison.results import CheckId, Output
from trt_attn.errors import InputError
from trt_attn.exporter.device import moved
from trt_attn.exporter.module.run import run_example
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.example import Example
from trt_attn.formats.module_call import split_arguments
from trt_attn.ops import accuracy
from trt_attn.ops.accuracy import Verdict

_FEW = 100  # elements, among which PyTorch's own error may be far below its usual size by chance
_WRONG = (
    "Its fused ops are right, so the fault is in its weights or its standard ONNX ops. Check that this is the module "
    "that was exported, in eval() mode."
)


def example_for(bundle: Bundle, backend: Backend, module: object, inputs: Any) -> Example:
    """The example recorded at the export, or else a run of `module`, by default on the recorded inputs."""
    if module is None and inputs is not None:
        raise InputError("Other inputs need the module too: trt_attn.compare(DIR, source=module, inputs=inputs)")
    if module is not None and not isinstance(module, nn.Module):
        raise InputError(f"{bundle.path} came from a module, so its source is that module. Pass it, or leave it out.")
    call = bundle.manifest.module_call(bundle.shared_model.graph)
    recorded = Example.of(bundle) if inputs is None else None
    arguments = call.arguments_for(recorded.inputs) if recorded else split_arguments(inputs)
    dimensions = measure_module(bundle.manifest.inputs, call.feed(*arguments), bundle.manifest.source.guards)
    if limits := backend.limits():
        limits.check(dimensions)
    if module is None and recorded:
        return recorded
    assert isinstance(module, nn.Module)
    if recorded:
        arguments = moved(arguments, next(module.parameters(), torch.empty(0)).device)
    with progress.task("Running the module in PyTorch"):
        return run_example(module, call, arguments)


class ModuleComparator(GraphComparator):
    def run(self, example: Example, chosen: Collection[str]) -> None:
        records = [record for stage in self.bundle.manifest.stages for record in stage.ops if record.path in chosen]
        with progress.task("Checking each fused op"):
            self._ops_by_definition("", records, self.model, example.inputs)
        with progress.task("Running the whole module as shipped"), self._running("the whole module"):
            (actual,) = self.backend.run_whole(self.model, [example.inputs])
            baseline = with_8_bit_rounding(example.baseline, self.bundle, example.inputs)
            self._sparse_output(example.inputs, actual)
        check = CheckId("", "", "model", "shipped")
        floats = {name: x for name, x in actual.items() if x.is_floating_point()}
        outputs = {name: self._output(x, baseline[name], example.reference[name]) for name, x in floats.items()}

        def remedy() -> str:
            return self._range(None, {name: output.actual for name, output in outputs.items()}) or _WRONG

        if outputs:
            self.results.compare(check, outputs, remedy)
        for name in actual:
            if name in floats:
                continue
            ours, theirs = actual[name], example.baseline[name]
            share = (ours != theirs).sum().item() / max(1, ours.numel()) if ours.shape == theirs.shape else 1
            self.results.add(check, name, Verdict("changed", share, 0), remedy)

    def _output(self, actual: Tensor, baseline: Tensor, reference: Tensor) -> Output:
        if actual.shape != reference.shape:
            return Output(actual, reference, lambda _: Verdict("error", math.inf, accuracy.FP32_ERROR))
        masked = reference.isinf() & (actual == reference)  # as in a mask, or logits that were ruled out
        rows = (1, -1, reference.shape[-1] if reference.numel() and reference.ndim else 1)
        actual, baseline, reference = (x.masked_fill(masked, 0).reshape(rows) for x in (actual, baseline, reference))
        tolerance = self.tolerances.up_to()
        if reference.numel() < _FEW and not tolerance.fixed:
            tolerance = replace(
                tolerance, times=tolerance.times or 1, fixed=tolerance.limit(torch.finfo(baseline.dtype).eps / 2)
            )
        return Output(actual, reference, tolerance.layer(reference, baseline))
