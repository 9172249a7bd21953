"""A bundle's graph on ONNX Runtime."""

import logging
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime as ort
import torch
from onnx_ir.tensor_adapters import from_torch_dtype, to_torch_dtype
from torch import Tensor

from trt_attn.backends import devices, gpu_needs, memory
from trt_attn.backends.base import Backend, Unavailable
from trt_attn.backends.folded_weights import fold_weights
from trt_attn.backends.runner import NO_FEED, DeviceRunner, Feed, Layout, Runner
from trt_attn.families.dimensions import with_derived
from trt_attn.formats.bundle import KERNELS, Bundle
from trt_attn.formats.gpu_needs import GpuNeeds
from trt_attn.formats.schema import TensorSpec, dimension_sizes, is_settled
from trt_attn.ops.nodes import spec_of
from trt_attn.plugins.cuda import device as driver
from trt_attn.plugins.ort import cuda_kernels, session

log = logging.getLogger(__name__)


class OrtCpu(Backend):
    name, has_threads = "ort-cpu", True

    def __init__(self, bundle: Bundle, place: torch.device | None) -> None:
        if place and place.type != "cpu":
            raise Unavailable(f"the device is {place}")
        super().__init__(bundle, torch.device("cpu"))

    def open(self, model: ir.Model, threads: int = 0) -> Runner:
        model, weights = fold_weights(self.bundle, model, session.CPU, self.shared, self.device)
        return HostRunner(session.create_session(model, self.bundle.path, threads=threads), weights=weights)

    def open_piece(self, piece: ir.Model, feed: Feed, threads: int = 0) -> Runner:
        return HostRunner(session.create_session(piece, self.bundle.path, threads=threads))

    def too_large(self, dimensions: Mapping[str, int] | None = None) -> str | None:
        # The provider holds the weights in fp32, and again packed for its matmul, unless they are its inputs.
        widening = 1 if self.bundle.manifest.options.dtype == "fp32" else 2
        copies = widening * (1 if self.bundle.manifest.shares_weights else 2)
        return memory.short_on(self.device, copies * gpu_needs.widened_bytes(self.bundle))


class OrtCuda(Backend):
    name = "ort-cuda"

    def __init__(self, bundle: Bundle, place: torch.device | None) -> None:
        index = devices.gpu_index(place)
        self._gpu = driver.gpus()[index]
        if reason := session.lacking_for_cuda():
            raise Unavailable(f"ONNX Runtime lacks its CUDA provider ({reason})")
        try:
            device, self._resident = devices.cuda(index), True
        except Unavailable:  # The provider still runs, and tensors cross on the host.
            device, self._resident = torch.device("cpu"), False
        super().__init__(bundle, device)

    @cached_property
    def _kernels(self) -> cuda_kernels.Available:
        """Prefers the kernels stored in the bundle, because those are what ships."""
        return cuda_kernels.Available(
            lambda: self.bundle.shared_model.graph, self.bundle.path / KERNELS, self._gpu.arch
        )

    def open(self, model: ir.Model, threads: int = 0) -> Runner:
        if not self._resident:
            if self.bundle.manifest.shares_weights:
                log.warning("Each graph has its own copy of the weights. To share one, install PyTorch with CUDA.")
            return self._on_host(model, {})
        model, weights = fold_weights(self.bundle, model, session.CUDA, self.shared, self.device)
        if CudaRunner.can_size_outputs(model.graph):
            return CudaRunner(model, self.bundle.path, self._kernels, self.device, weights)
        return self._on_host(model, weights)

    def open_piece(self, piece: ir.Model, feed: Feed, threads: int = 0) -> Runner:
        return self._on_host(piece, {})

    def _on_host(self, piece: ir.Model, weights: Feed) -> Runner:
        settings = {"device_id": self._gpu.index}
        ort_session = session.create_session(piece, self.bundle.path, session.CUDA, 0, self._kernels.folder, settings)
        return HostRunner(ort_session, self._kernels, weights)

    def gpu_needs(self, bounds: gpu_needs.Bounds) -> GpuNeeds | None:
        return gpu_needs.for_ort(self.bundle, self.bundle.shared_model.graph, bounds) if self._resident else None


class HostRunner(Runner):
    """Runs a session of either provider on tensors in host memory. `weights` are inputs on the provider's device."""

    def __init__(
        self, created: ort.InferenceSession, kernels: cuda_kernels.Available | None = None, weights: Feed = NO_FEED
    ) -> None:
        self._session, self._kernels = created, kernels  # The library reads the kernels' folder as it runs.
        self._held = dict(weights)

    def hold(self, feed: Feed) -> None:
        self._held = self._held | {name: tensor.cpu() for name, tensor in feed.items()}

    def infer(self, feed: Feed) -> dict[str, Tensor]:
        return session.run(self._session, {name: tensor.cpu() for name, tensor in feed.items()} | self._held)


class CudaRunner(DeviceRunner):
    """Runs on GPU tensors. The provider's stream is fixed when the session is created, so it has a dedicated one."""

    def __init__(
        self,
        model: ir.Model,
        folder: Path,
        kernels: cuda_kernels.Available,
        device: torch.device,
        weights: Feed = NO_FEED,
    ) -> None:
        super().__init__(device)
        self._held = dict(weights)
        self._inputs = {str(value.name): TensorSpec.of(spec_of(value)) for value in model.graph.inputs}
        self._outputs = {
            str(value.name): (to_torch_dtype(value.dtype), TensorSpec.of(spec_of(value)))
            for value in model.graph.outputs
            if value.dtype
        }
        settings = {"device_id": device.index, "user_compute_stream": str(self.stream.cuda_stream)}
        with torch.cuda.device(device):
            self._session = session.create_session(model, folder, session.CUDA, 0, kernels.folder, settings)
        self._kernels, self._binding = kernels, self._session.io_binding()
        self._options = ort.RunOptions()
        self._options.add_run_config_entry("disable_synchronize_execution_providers", "1")

    @staticmethod
    def can_size_outputs(graph: ir.Graph) -> bool:
        """Whether every output dimension is fixed, or can be derived by name from the inputs' dimensions."""
        named = with_derived({str(size): 2 for value in graph.inputs for size in value.shape or ()})
        return all(
            value.shape is not None
            and all(isinstance(size, int) or (size.value and is_settled(size.value, named)) for size in value.shape)
            for value in graph.outputs
        )

    def _output_layouts(self, inputs: Feed) -> Mapping[str, Layout]:
        sizes = dimension_sizes(self._inputs, {name: x.shape for name, x in inputs.items()})
        return {name: (dtype, spec.sized(with_derived(sizes))) for name, (dtype, spec) in self._outputs.items()}

    def _enqueue(self, inputs: Feed, outputs: Feed, current: Any) -> None:
        with self._own_stream_after(current), session.explaining_errors("run the graph", session.RUN_ADVICE):
            for bind, tensors in ((self._binding.bind_input, inputs), (self._binding.bind_output, outputs)):
                for name, x in tensors.items():
                    element_type = int(from_torch_dtype(x.dtype))
                    bind(name, self.device.type, self.device.index, element_type, list(x.shape), x.data_ptr())
            self._session.run_with_iobinding(self._binding, self._options)
