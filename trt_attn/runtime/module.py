"""The stand-in for any exported module."""

from typing import Any, NoReturn

import onnx_ir as ir
import torch

from trt_attn.backends.base import Backend
from trt_attn.backends.signature import measure_module
from trt_attn.errors import InputError
from trt_attn.formats.nested import decoded
from trt_attn.runtime.weightless import Weightless


class Module(Weightless):
    """Takes the arguments that the module was exported with, and returns what the module returned."""

    def __init__(self, backend: Backend, model: ir.Model) -> None:
        super().__init__()
        self._manifest = backend.bundle.manifest
        self._limits = backend.limits()
        self._runner = backend.open(model)
        self._call = self._manifest.module_call(model.graph)
        self._place(self._manifest.options.dtype, backend.name, backend.device)

    @property
    def dtype(self) -> torch.dtype:
        return self.anchor.dtype

    @property
    def device(self) -> torch.device:
        return self.anchor.device

    def extra_repr(self) -> str:
        return f"{self._manifest.source.module} in {self._manifest.options.dtype} on {self.backend} ({self._device})"

    @property
    def text_model(self) -> NoReturn:
        """diffusers looks for this attribute before it loads a LoRA into a text encoder."""
        raise InputError(
            f"This LoRA also changes the text encoder, but that {self._manifest.source.module} is a bundle, so "
            "only the transformer has it. Keep the PyTorch text encoder, or fuse the LoRA into it before export."
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        feed = self._call.feed(args, kwargs)
        if with_gradient := [name for name, x in feed.items() if x.requires_grad and torch.is_grad_enabled()]:
            raise InputError(
                f"{with_gradient[0]} requires a gradient, but a bundle has none. Call it in torch.no_grad()."
            )
        dimensions = measure_module(self._manifest.inputs, feed, self._manifest.source.guards)
        if self._limits:
            self._limits.check(dimensions)
        outputs = self._runner.infer(feed)
        device = next(iter(feed.values()), self.anchor).device
        return decoded(self._call.result, lambda name: outputs[name].to(device), _model_output)


def _model_output(entries: dict[str, Any]) -> Any:
    """An output that, like those of diffusers and transformers, can be read by key, attribute or position."""
    from diffusers.utils import BaseOutput

    return BaseOutput(entries)
