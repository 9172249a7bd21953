"""A runner of one whole graph, such as a denoising step, behind the checks that every call must pass."""

from dataclasses import dataclass
from typing import Any, Self

import onnx_ir as ir
import torch
from torch import Tensor

from trt_attn.backends.base import Backend
from trt_attn.backends.limits import Limits
from trt_attn.backends.runner import Feed, Runner
from trt_attn.backends.signature import OUTPUT, Dimensions, Signature, measure_module
from trt_attn.backends.split import Split, SplitRunner
from trt_attn.errors import InputError
from trt_attn.formats.guards import Guard
from trt_attn.formats.schema import TensorSpec
from trt_attn.lora.inputs import LoraInputs, Selection
from trt_attn.ops.nodes import SPARSITY_INPUT, spec_of


@dataclass
class Step:
    """It takes tensors from any device, and returns tensors on `device` that the caller owns."""

    backend: str
    device: torch.device
    signature: Signature
    runner: Runner
    limits: Limits | None = None
    source: Backend | None = None  # the backend that opened the runner, if it is in this process
    lora_inputs: LoraInputs | None = None
    guards: list[Guard] | None = None  # a module's; None for a family's transformer, whose signature checks its sizes
    _loras: Selection | None = ()  # the adapters that the LoRA inputs now hold

    @classmethod
    def open(cls, backend: Backend, model: ir.Model) -> "Step":
        """Load `model`, the graph of the backend's bundle, with no LoRA active."""
        return cls.of(backend, backend.open_base(model))

    @classmethod
    def of(cls, backend: Backend, runner: Runner) -> "Step":
        """A step around `runner`, which computes the graph of the backend's bundle."""
        manifest, lora_inputs = backend.bundle.manifest, LoraInputs.of_graph(backend.bundle.manifest)
        signature = Signature(manifest.inputs, TensorSpec.of(spec_of(backend.bundle.shared_model.graph.outputs[0])))
        if not manifest.has_fixed_inputs:
            runner.cached = manifest.route(backend.bundle.shared_model.graph).cached()
        guards = None if manifest.source.family else manifest.source.guards
        return cls(backend.name, backend.device, signature, runner, backend.limits(), backend, lora_inputs, guards)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copies of a loaded model share the backend's weights, which nothing changes."""
        return self

    def __call__(self, feed: Feed) -> Tensor:
        """A transformer's prediction."""
        return self.infer(feed)[OUTPUT]

    def infer(self, feed: Feed) -> dict[str, Tensor]:
        """Every output by name. Raises InputError for inputs that the graph or its engine does not take."""
        self.check(feed)
        return self.runner.infer(feed)

    def check(self, feed: Feed) -> Dimensions:
        if self.guards is None:
            dimensions = self.signature.measure(feed)
        else:
            dimensions = measure_module(self.signature.inputs, feed, self.guards)
        if self.limits:
            self.limits.check(dimensions)
        return dimensions

    def set_loras(self, selection: Selection) -> bool:
        """Swap to the adapters in `selection`, which must fit. Returns whether anything changed."""
        if self._loras is not None and list(selection) == list(self._loras):
            return False
        self._loras = None  # An interrupt leaves a mixture, which must not pass for the old or the new selection.
        self._hold(selection)
        self._loras = selection
        return True

    @property
    def takes_sparsity(self) -> bool:
        return self.source is not None and self.source.bundle.manifest.takes_sparsity

    def set_sparsity(self, sparsity: float) -> None:
        """Set the threshold for later calls, if the graph has sparse attention."""
        if self.takes_sparsity:
            self.runner.hold({SPARSITY_INPUT: torch.full((1,), sparsity, dtype=torch.float32, device=self.device)})

    def _hold(self, selection: Selection) -> None:
        for name, packed in self.lora_inputs.packed(selection, self.device) if self.lora_inputs else ():
            self.runner.hold({name: packed})

    def split(self) -> SplitRunner:
        """Switch to running the model in three parts. The whole model is freed first, so weights are held once."""
        if isinstance(self.runner, SplitRunner):
            return self.runner
        assert self.source is not None
        if reason := self.source.why_unsplittable():
            raise InputError(f"Cannot cache steps: {reason}.")
        bundle = self.source.bundle
        model = bundle.load_model()
        split = Split.of(bundle, model)
        del self.runner
        try:
            with bundle.unchanged():
                self.runner = parts = self.source.open_split(split)
        except BaseException:
            with bundle.unchanged():
                self.runner = self.source.open(model)
            raise
        finally:
            if hasattr(self, "runner"):
                self._hold(self._loras or ())
                self.set_sparsity(0)
        return parts
