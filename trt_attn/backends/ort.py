"""A bundle's graph on ONNX Runtime."""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir
import onnxruntime as ort
import torch
from torch import Tensor

from trt_attn.backends import memory
from trt_attn.backends.runner import DeviceRunner, Runner
from trt_attn.backends.signature import OUTPUT, Dimensions, Signature
from trt_attn.errors import RequirementError
from trt_attn.formats.bundle import KERNELS, Bundle
from trt_attn.ops import dtypes
from trt_attn.plugins.cuda import device as gpu
from trt_attn.plugins.ort import cuda_kernels, session


class OrtCpu(Runner):
    def __init__(self, bundle: Bundle, model: ir.Model, signature: Signature) -> None:
        super().__init__("ort-cpu", signature, torch.device("cpu"))
        # The provider holds the weights in fp32, and again packed for its matmul.
        needed = bundle.manifest.weights_bytes * (2 if bundle.manifest.options.dtype == "fp32" else 4)
        if needed > (free := memory.available_memory()):
            raise RequirementError(
                f"On the CPU this model needs about {needed / 2**30:.0f} GiB of memory, and {free / 2**30:.0f} GiB "
                "is free. Use a GPU, or a larger machine."
            )
        bundle.verify()
        self._session = session.create_session(model, bundle.path)

    def _run(self, feed: Mapping[str, Tensor], dimensions: Dimensions) -> Tensor:
        return session.run(self._session, {name: tensor.cpu() for name, tensor in feed.items()})[OUTPUT]


class OrtCuda(DeviceRunner):
    """The provider's stream is fixed when the session is made, so it gets one of its own."""

    def __init__(self, bundle: Bundle, model: ir.Model, signature: Signature, device: torch.device) -> None:
        super().__init__("ort-cuda", signature, device)
        bundle.verify()
        arch = gpu.gpus()[device.index].arch
        self._kernels = cuda_kernels.Available(lambda: model.graph, bundle.path / KERNELS, arch)
        settings = {"device_id": device.index, "user_compute_stream": str(self.stream.cuda_stream)}
        self._session = session.create_session(
            model, bundle.path, session.CUDA, kernels=self._kernels.folder, settings=settings
        )
        self._binding = self._session.io_binding()
        self._options = ort.RunOptions()
        self._options.add_run_config_entry("disable_synchronize_execution_providers", "1")

    def _enqueue(self, tensors: Mapping[str, Tensor], current: Any) -> None:
        with self._own_stream_after(current):
            for name, tensor in tensors.items():
                bind = self._binding.bind_output if name == OUTPUT else self._binding.bind_input
                element_type = int(dtypes.ONNX[dtypes.name_of(tensor.dtype)])
                bind(name, self.device.type, self.device.index, element_type, list(tensor.shape), tensor.data_ptr())
            self._session.run_with_iobinding(self._binding, self._options)
