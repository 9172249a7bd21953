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
    """A callable step. It takes tensors from any device, and returns a tensor on `device` that the caller owns."""

    backend: str
    device: torch.device
    signature: Signature
    runner: Runner
    limits: Limits | None = None
    source: Backend | None = None  # the backend that opened the runner, if it is in this process
    lora_inputs: LoraInputs | None = None
    _loras: Selection | None = ()  # the adapters that the LoRA inputs now hold

    @classmethod
    def open(cls, backend: Backend, model: ir.Model) -> "Step":
        """Load `model`, the graph of the backend's bundle, with no LoRA active."""
        signature = Signature.of(backend.bundle, model.graph)
        runner = backend.open_base(model)
        lora_inputs = LoraInputs.of(backend.bundle.manifest)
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
        """Swap to the adapters in `selection`, which must fit. Returns whether anything changed."""
        if self._loras is not None and list(selection) == list(self._loras):
            return False
        self._loras = None  # An interrupt leaves a mixture, which must not pass for the old or the new selection.
        self._hold(selection)
        self._loras = selection
        return True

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
        return parts
