"""One denoising step: a runner of the whole model, behind the checks that every call must pass."""

from dataclasses import dataclass

import onnx_ir as ir
import torch
from torch import Tensor

from trt_attn.backends.base import Backend
from trt_attn.backends.limits import Limits
from trt_attn.backends.runner import Feed, Runner
from trt_attn.backends.signature import OUTPUT, Dimensions, Signature
from trt_attn.backends.split import Split, SplitRunner
from trt_attn.errors import InputError
from trt_attn.lora.inputs import LoraInputs, Selection


@dataclass
class Step:
    """Takes tensors from any device. The result is on `device`, and is the caller's to keep."""

    backend: str
    device: torch.device
    signature: Signature
    runner: Runner
    limits: Limits | None = None
    source: Backend | None = None  # what opened the runner, if that is in this process
    lora_inputs: LoraInputs | None = None
    _loras: Selection | None = ()  # what those hold

    @classmethod
    def open(cls, backend: Backend, model: ir.Model) -> "Step":
        """`model` is the graph of the backend's bundle."""
        signature = Signature.of(backend.bundle, model.graph)
        runner, lora_inputs = backend.open_base(model), LoraInputs.of(backend.bundle.manifest)
        return cls(backend.name, backend.device, signature, runner, backend.limits(), backend, lora_inputs)

    def __call__(self, feed: Feed) -> Tensor:
        self.check(feed)
        return self.runner.infer(feed)[OUTPUT]

    def check(self, feed: Feed) -> Dimensions:
        dimensions = self.signature.measure(feed)
        if self.limits:
            self.limits.check(dimensions)
        return dimensions

    def set_loras(self, selection: Selection) -> bool:
        """Swap to those adapters, which must fit. Returns whether that was a change."""
        if self._loras is not None and list(selection) == list(self._loras):
            return False
        self._loras = None  # An interrupt leaves a mixture, which the next call must not take for either.
        self._hold(selection)
        self._loras = selection
        return True

    def _hold(self, selection: Selection) -> None:
        for name, packed in self.lora_inputs.packed(selection, self.device) if self.lora_inputs else ():
            self.runner.hold({name: packed})

    def split(self) -> SplitRunner:
        """From now on run the model in its three parts. The whole is freed first, so the weights are held once."""
        if isinstance(self.runner, SplitRunner):
            return self.runner
        assert self.source is not None
        if reason := self.source.why_unsplittable():
            raise InputError(f"Cannot cache steps: {reason}.")
        bundle = self.source.bundle
        split = Split.of(bundle, model := bundle.load_model())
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
        return parts
