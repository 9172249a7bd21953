"""Each model's config.pbtxt, built through Triton's own schema."""

from typing import Any

from google.protobuf import text_format

from trt_attn.backends.signature import OUTPUT
from trt_attn.deployment.contents import OP_LIBRARY
from trt_attn.deployment.plan import Plan
from trt_attn.errors import import_extra
from trt_attn.formats.repository import TRANSFORMER
from trt_attn.formats.schema import TensorSpec
from trt_attn.serving import protocol

_FILES = {"tensorrt": "model.plan", "onnxruntime": "model.onnx", "python": "model.py"}
_PLATFORMS = {"tensorrt": "tensorrt_plan", "onnxruntime": "onnxruntime_onnx"}


def transformer(plan: Plan, version: int) -> str:
    deployment = plan.deployment
    first_axis = int(deployment.batches)  # Where Triton batches, shapes leave that axis out.
    config = _model(deployment.backend, plan.instances)
    for name, spec in deployment.inputs.items():
        config.input.add(name=name, **_tensor(spec, first_axis))
    _add_lora_input(config, plan)
    config.output.add(name=OUTPUT, **_tensor(deployment.output, first_axis))
    if deployment.batches:  # Triton joins only requests of equal shapes, and here only those that are already waiting.
        config.max_batch_size = deployment.ranges["batch"][1]
        config.dynamic_batching.SetInParent()

    if not deployment.settings.cache_threshold:  # With one, it loads its weights only if it is called.
        warm_up = config.model_warmup.add(name="zeros", batch_size=1)
        for name, spec in deployment.inputs.items():
            zeros = warm_up.inputs[name]
            zeros.data_type, zeros.zero_data = _tensor(spec)["data_type"], True
            zeros.dims.extend(spec.sized(deployment.warm_up)[first_axis:] or [1])

    if deployment.backend == "onnxruntime":
        cuda = config.optimization.execution_accelerators.gpu_execution_accelerator.add(name="cuda")
        cuda.parameters["use_tf32"] = "0"  # It is on by default, and TF32 is not fp32.
        if not plan.bundle.manifest.options.portable:
            # This goes to dlopen as it is, so the server must start in the repository.
            config.model_operations.op_library_filename.append(f"{TRANSFORMER}/{version}/{OP_LIBRARY}")
    return _as_text(config)


def text_to_image(plan: Plan) -> str:
    """It has no batching, which could change an image, and no warm-up request: `transformer` may still be loading."""
    config = _model("python", plan.instances)
    for name, spec in protocol.REQUEST.items():
        config.input.add(name=name, optional=name != "prompt", **_tensor(spec))
    _add_lora_input(config, plan)
    for name, spec in protocol.RESPONSE.items():
        config.output.add(name=name, **_tensor(spec))
    return _as_text(config)


def _add_lora_input(config: Any, plan: Plan) -> None:
    for name, spec in protocol.LORA.items() if plan.deployment.loras is not None else ():
        config.input.add(name=name, optional=True, **_tensor(spec))


def _as_text(config: Any) -> str:
    return str(text_format.MessageToString(config, use_short_repeated_primitives=True))


def _model(backend: str, instances: int) -> Any:
    """The config has no `name`, so that the model's folder may be renamed or copied."""
    schema = import_extra("tritonclient.grpc.model_config_pb2", "'tritonclient[grpc]'")
    config = schema.ModelConfig(
        backend=backend, platform=_PLATFORMS.get(backend), default_model_filename=_FILES[backend]
    )
    config.version_policy.latest.num_versions = 1
    config.instance_group.add(count=instances, kind="KIND_AUTO" if backend == "python" else "KIND_GPU")
    return config


def _tensor(spec: TensorSpec, first_axis: int = 0) -> dict[str, Any]:
    dims = [-1 if isinstance(size, str) else size for size in spec.shape[first_axis:]]
    data_type = f"TYPE_{spec.dtype.upper()}"
    if dims:
        return {"data_type": data_type, "dims": dims}
    return {"data_type": data_type, "dims": [1], "reshape": {"shape": []}}  # Triton allows no empty `dims`.
