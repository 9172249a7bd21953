"""ONNX Runtime sessions with the fused ops loaded, fed with PyTorch tensors."""

import ctypes.util
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import onnx
import onnx_ir as ir
import onnxruntime as ort
import torch
from onnx_ir.passes.common import ShapeInferencePass

from trt_attn.errors import RequirementError
from trt_attn.plugins.ort import library_path
from trt_attn.plugins.ort.widening import widen
from trt_attn.quantization.fp4_lowering import lower_fp4

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

_STATUS = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : ")
_SOURCE_LINE = re.compile(r"\S+\.(?:cc|cu|h):\d+ (?:[^()]*\((?:[^()]|\([^()]*\))*\)(?: const)?(?: \[with [^]]*\])? )?")
_NO_MEMORY = re.compile(r"Failed to allocate|bad_alloc|out of memory|ALLOC_FAILED", re.IGNORECASE)
_LOAD_ADVICE = "Upgrade ONNX Runtime or use another backend; if model.onnx was edited, export the model again."
RUN_ADVICE = "Check the inputs' sizes, and that any ids or indices are in range."


class OnnxRuntimeError(RequirementError):
    """ONNX Runtime could not load or run a graph."""


@contextmanager
def explaining_errors(action: str, advice: str) -> Iterator[None]:
    """Turn ONNX Runtime's exceptions, which share no base class and quote its C++ source, into OnnxRuntimeError."""
    try:
        yield
    except Exception as error:
        cause = _SOURCE_LINE.sub("", _STATUS.sub("", " ".join(str(error).split()))).rstrip(".")
        if isinstance(error, MemoryError) or _NO_MEMORY.search(cause):
            advice = "Free some memory, or use a smaller size or batch."
        raise OnnxRuntimeError(f"ONNX Runtime could not {action}: {cause}. {advice}") from error


def lacking_for_cuda() -> str | None:
    """The command that installs what the CUDA provider lacks, or None if it lacks nothing."""
    has_cudnn = torch.backends.cudnn.is_available() or ctypes.util.find_library("cudnn")
    return None if CUDA in ort.get_available_providers() and has_cudnn else "pip install 'onnxruntime-gpu[cuda,cudnn]'"


def create_session(
    model: ir.Model,
    folder: Path | None = None,
    provider: str = CPU,
    threads: int = 0,
    kernels: Path | None = None,
    settings: Mapping[str, object] | None = None,
    low_memory: bool = False,
) -> ort.InferenceSession:
    """A session for `model`, whose external weights are in `folder`. The model is left as it is.

    On CUDA the fused ops need `kernels`, a folder that `cuda_kernels.store` has filled. `settings` are the provider's.
    With `low_memory`, no weight is widened or packed ahead of its use, so each run is slower.
    """
    options = ort.SessionOptions()
    if kernels is not None:
        options.add_session_config_entry("trt_attn.kernels", _utf8(kernels))
    library = _utf8(library_path())
    with explaining_errors("load the fused ops", "Install trt-attn again."):
        options.register_custom_ops_library(library)
    if low_memory:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED  # The default widens every weight first.
        options.add_session_config_entry("session.disable_prepacking", "1")
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # Errors arrive as exceptions.
    # Idle workers would otherwise spin, and slow PyTorch's threads in the same process.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # ONNX Runtime's Q/DQ fusions round differently. Without them, each weight is widened once, at session start.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    model = prepared(model, provider)
    if provider != CPU:
        ort.preload_dlls()  # cuDNN and cuBLAS, from their wheels
    settings = ({"use_tf32": 0} if provider == CUDA else {}) | dict(settings or {})
    proto = ir.to_proto(model)
    if folder is not None:
        folder = _follow_link(proto, folder)
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", _utf8(folder))
    with explaining_errors("load the graph", _LOAD_ADVICE):
        providers = [(provider, settings)]
        session = ort.InferenceSession(proto.SerializeToString(), options, providers, enable_fallback=False)
    if provider not in session.get_providers():  # ONNX Runtime drops a provider that fails to load, and goes on.
        raise RequirementError(
            f"ONNX Runtime could not start {provider}. Install its libraries: pip install 'onnxruntime-gpu[cuda,cudnn]'"
        )
    return session


def prepared(model: ir.Model, provider: str) -> ir.Model:
    """A copy of `model` in ops that the provider has. A second call changes nothing more."""
    model = model.clone()
    lower_fp4(model.graph)
    if provider == CPU:
        if any(value.dtype is None for node in model.graph for value in node.outputs):
            ShapeInferencePass(check_type=False, strict_mode=False)(model)
        widen(model.graph)
    return model


def _follow_link(proto: onnx.ModelProto, folder: Path) -> Path:
    """ONNX Runtime refuses weights that link out of their folder, as the Hub cache's do. So name the real file."""
    entries = [entry for tensor in proto.graph.initializer for entry in tensor.external_data if entry.key == "location"]
    if len({entry.value for entry in entries}) != 1 or not (link := folder / entries[0].value).is_symlink():
        return folder
    file = link.resolve()
    for entry in entries:
        entry.value = _utf8(file.name)
    return file.parent


def _utf8(path: str | Path) -> str:
    """An embedded Python, such as Triton's, may have decoded the path as ASCII with escapes."""
    return os.fsencode(path).decode()


def run(session: ort.InferenceSession, feed: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Run the session on CPU tensors. They are passed by DLPack, since `session.run` takes no bf16."""
    names = [output.name for output in session.get_outputs()]
    values = {name: ort.OrtValue.from_dlpack(tensor.detach().contiguous()) for name, tensor in feed.items()}
    with explaining_errors("run the graph", RUN_ADVICE):
        outputs = session.run_with_ort_values(names, values)
    return dict(zip(names, map(torch.from_dlpack, outputs), strict=True))
