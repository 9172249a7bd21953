"""Each model's config.pbtxt, built through Triton's own schema."""

from typing import Any

from trt_attn.deployment.contents import OP_LIBRARY
from trt_attn.deployment.plan import Plan
from trt_attn.formats import model_config
from trt_attn.formats.repository import PLAN, TRANSFORMER
from trt_attn.serving import protocol

_FILES = {"tensorrt": PLAN, "onnxruntime": "model.onnx", "python": "model.py"}
_PLATFORMS = {"tensorrt": "tensorrt_plan", "onnxruntime": "onnxruntime_onnx"}


def transformer(plan: Plan, version: int) -> str:
    deployment = plan.deployment
    first_axis = int(deployment.batches)  # Where Triton batches, shapes leave that axis out.
    config = _model(deployment.backend, plan.instances)
    for name, spec in deployment.inputs.items():
        config.input.add(name=name, **model_config.tensor(spec, first_axis))
    protocol.add_inputs(config, protocol.LORA if deployment.loras is not None else {})
    for name, spec in deployment.outputs.items():
        config.output.add(name=name, **model_config.tensor(spec, first_axis))
    if deployment.batches:  # Triton joins only requests of equal shapes, and here only those that are already waiting.
        config.max_batch_size = deployment.ranges["batch"][1]
        config.dynamic_batching.SetInParent()
    if most := deployment.settings.max_queue:  # Not by default, since a bounded queue can delay a step.
        model_config.bound_queue(config, most)

    if plan.pipeline and deployment.backend == "python":
        protocol.load_on_demand(config)
    elif not deployment.module_outputs:  # For a module, zeros may not be valid inputs.
        warm_up = config.model_warmup.add(name="zeros", batch_size=1)
        for name, spec in deployment.inputs.items():
            zeros = warm_up.inputs[name]
            zeros.data_type = model_config.tensor(spec)["data_type"]
            zeros.zero_data = True
            zeros.dims.extend(spec.sized(deployment.warm_up)[first_axis:] or [1])

    if deployment.backend == "onnxruntime":
        cuda = config.optimization.execution_accelerators.gpu_execution_accelerator.add(name="cuda")
        cuda.parameters["use_tf32"] = "0"  # It is on by default, and TF32 is not fp32.
        if not plan.bundle.manifest.options.portable:
            # This goes to dlopen as it is, so the server must start in the repository.
            config.model_operations.op_library_filename.append(f"{TRANSFORMER}/{version}/{OP_LIBRARY}")
    return model_config.as_text(config)


def text_to_image(plan: Plan) -> str:
    """The config.pbtxt of `text_to_image`. It has no batching, which could change an image."""
    config = _model("python", plan.instances)
    protocol.complete(config, plan.deployment)
    return model_config.as_text(config)


def _model(backend: str, instances: int) -> Any:
    """The config has no `name`, so that the model's folder may be renamed or copied."""
    config = model_config.new(backend=backend, platform=_PLATFORMS.get(backend), default_model_filename=_FILES[backend])
    config.version_policy.latest.num_versions = 1
    config.instance_group.add(count=instances, kind="KIND_AUTO" if backend == "python" else "KIND_GPU")
    return config
