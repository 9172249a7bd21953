"""The runner behind `polygraphy run --trt-attn-BACKEND`."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from polygraphy.backend.base import BaseRunner
from polygraphy.common import TensorMetadata
from polygraphy.datatype import DataType
from polygraphy.logger import G_LOGGER

from trt_attn.backends.choice import open_backend
from trt_attn.errors import InputError
from trt_attn.formats.bundle import GRAPH, Bundle
from trt_attn.ops import dtypes

_SHOWN = {"bf16": DataType.FLOAT32, "fp16": DataType.FLOAT16, "fp32": DataType.FLOAT32, "bool": DataType.BOOL}


class BundleRunner(BaseRunner):
    """Takes fp32 in place of bf16, which NumPy lacks, and widens its outputs, since Polygraphy's statistics need it."""

    def __init__(self, model: str, backend: str, outputs: Sequence[str] | None) -> None:
        super().__init__(prefix=f"trt-attn-{backend}")
        path = Path(model)
        if path.is_file() and path.name != GRAPH:
            raise InputError(f"{path} is not a bundle or its {GRAPH}. Pass the folder that trt-attn export wrote.")
        self.bundle = Bundle.open(path.parent if path.is_file() else path, strict=False)
        self.bundle.require_single_graph("The Polygraphy runner")
        if outputs and backend == "tensorrt":
            raise InputError("An engine's outputs are fixed. Leave out --onnx-outputs, or run trt-attn compare.")
        self.model, self.backend = self.bundle.load_model(), open_backend(self.bundle, backend)
        if outputs:
            values = ir.convenience.create_value_mapping(self.model.graph)
            if unknown := [name for name in outputs if name not in values]:
                raise InputError(f"The graph has no value {unknown[0]!r}. manifest.json lists each block's outputs.")
            self.model.graph.outputs[:] = [values[name] for name in dict.fromkeys(outputs)]

    def activate_impl(self) -> None:
        if reason := self.backend.too_large():
            G_LOGGER.critical(f"The model does not fit: {reason}. trt-attn compare runs it a block at a time.")
        with self.bundle.unchanged():
            self.inner = self.backend.open_base(self.model)

    def get_input_metadata_impl(self) -> Any:
        metadata = TensorMetadata()
        for name, spec in self.bundle.manifest.inputs.items():
            metadata.add(name, _SHOWN.get(spec.dtype) or DataType.from_dtype(getattr(torch, spec.dtype)), spec.shape)
        return metadata

    def infer_impl(self, feed_dict: Mapping[str, Any]) -> dict[str, Any]:
        feed = {name: torch.as_tensor(x) for name, x in feed_dict.items()}
        for name, spec in self.bundle.manifest.inputs.items():
            feed[name] = feed[name].to(dtypes.TORCH.get(spec.dtype)).contiguous()
        start = time.perf_counter()
        try:
            outputs = {name: x.cpu() for name, x in self.inner.infer(feed).items()}
        except Exception as error:  # ONNX Runtime's exceptions share no base class.
            G_LOGGER.critical(f"{error}\nFor inputs that fit each other, use trt-attn compare --save-inputs.")
        self.inference_time = time.perf_counter() - start
        return {name: (x.float() if x.is_floating_point() else x).numpy().copy() for name, x in outputs.items()}

    def deactivate_impl(self) -> None:
        del self.inner
