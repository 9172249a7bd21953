"""The tensors of `text_to_image`, and a first request to show."""

import json
from collections.abc import Mapping
from pathlib import Path

from trt_attn.errors import InputError
from trt_attn.formats import model_config
from trt_attn.formats.model_config import ModelConfig
from trt_attn.formats.repository import DEPLOYMENT, MAX_QUEUE, TRANSFORMER, Deployment, PipelineConfig
from trt_attn.formats.schema import TensorSpec
from trt_attn.serving.stored import ON_DEMAND

# Text and PNG travel as bytes. A string tensor kills the Python backend of nvidia-pytriton's server under numpy 2.
_BYTES = TensorSpec(dtype="uint8", shape=["bytes"])
REQUEST = {
    "prompt": _BYTES,
    **{name: TensorSpec(dtype="int32", shape=[1]) for name in ("width", "height", "steps")},
    "guidance": TensorSpec(dtype="fp32", shape=[1]),
    "seed": TensorSpec(dtype="int64", shape=[1]),
    "negative_prompt": _BYTES,
    "true_cfg_scale": TensorSpec(dtype="fp32", shape=[1]),
    "image": _BYTES,  # the files to edit, one after another
    "image_lengths": TensorSpec(dtype="int64", shape=["images"]),  # in bytes, if there are several
    "mask": _BYTES,
    "strength": TensorSpec(dtype="fp64", shape=[1]),  # In fp32, 0.8 of 5 steps would round to another count.
    "quality": _BYTES,  # HIGH_QUALITY skips no steps
}
LORA = {"lora": _BYTES}  # `NAME[:SCALE],...`, optional, for both models of a bundle with LoRA inputs
RESPONSE = {
    "png": _BYTES,
    "seed": REQUEST["seed"],
    "version": REQUEST["seed"],
    "pixels": TensorSpec(dtype="uint8", shape=["height", "width", "channels"]),  # only if asked for in place of `png`
}
# Parameters of the API's requests.
CHECKED_VERSION = "checked_version"  # the version whose tokenizer has counted the prompts already
PREVIEW_COUNT = "preview_count"
NUDGE = {"priority": 2, "timeout": 1}  # Triton's own, of a request that only wakes its queue; in microseconds
HIGH_QUALITY = b"high"
MAX_PROMPT_BYTES, MAX_GUIDANCE = 16384, 100
QUEUE_FULL, MODEL_DEAD = "Exceeds maximum queue size", "Stub process"  # in Triton's messages
_YEAR_MICROSECONDS = 365 * 86_400 * 10**6
SECONDS_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0, 120.0, 300.0)  # of the latency metrics


def pipeline_of(version: Path) -> PipelineConfig:
    """Read the pipeline's settings in a version folder of `text_to_image`. Raises InputError if they are damaged."""
    settings = Deployment.read(version).pipeline
    if settings is None:
        raise InputError(f"{version / DEPLOYMENT} is damaged: it has no pipeline. Deploy again.")
    return settings


def add_inputs(config: ModelConfig, specs: Mapping[str, TensorSpec]) -> None:
    for name in specs:
        if all(tensor.name != name for tensor in config.input):
            config.input.add(name=name, optional=name != "prompt", **model_config.tensor(specs[name]))


def complete(config: ModelConfig, deployment: Deployment) -> None:
    """Give a configuration of `text_to_image` its tensors and its queue's bound, keeping those that it has."""
    add_inputs(config, REQUEST | (LORA if deployment.loras is not None else {}))
    for name in RESPONSE:
        if all(tensor.name != name for tensor in config.output):
            config.output.add(name=name, **model_config.tensor(RESPONSE[name]))
    # A deployment without a pipeline keeps an older version of `text_to_image`.
    if not config.HasField("dynamic_batching") or deployment.pipeline is None:
        model_config.bound_queue(config, deployment.settings.max_queue or MAX_QUEUE)


def allow_nudges(config: ModelConfig) -> None:
    """Give `text_to_image` a second queue for `NUDGE`, so that it takes no client's place, and may time out."""
    batching = config.dynamic_batching
    batching.priority_levels = max(batching.priority_levels, NUDGE["priority"])
    batching.default_priority_level = batching.default_priority_level or 1
    policy = batching.priority_queue_policy[NUDGE["priority"]]
    policy.max_queue_size = batching.default_queue_policy.max_queue_size
    policy.allow_timeout_override = True
    policy.default_timeout_microseconds = _YEAR_MICROSECONDS  # A request can only shorten a timeout.


def load_on_demand(config: ModelConfig) -> None:
    """Make a Python `transformer` load nothing until a client calls it, since `text_to_image` holds the weights."""
    config.ClearField("model_warmup")
    config.parameters[ON_DEMAND].string_value = "true"


_NUMPY = {"bf16": "ml_dtypes.bfloat16", "fp16": "np.float16", "fp32": "np.float32", "bool": "bool"}
_CLIENT = """\
import ml_dtypes, numpy as np, tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype as kind
arrays = {{
{arrays}}}
inputs = [triton.InferInput(name, x.shape, kind(x.dtype)).set_data_from_numpy(x) for name, x in arrays.items()]
result = triton.InferenceServerClient("{address}").infer("{model}", inputs)
print(result.as_numpy({output}).shape)
"""


def example(deployment: Deployment, grpc_address: str) -> str:
    """A Python program that sends one request to `transformer`."""
    arrays = {}
    for name, spec in deployment.inputs.items():
        shape = list(spec.sized(deployment.warm_up))
        if deployment.batches and len(shape) == 1:  # Triton needs an axis beside the batch.
            shape.append(1)
        arrays[name] = f"np.ones({shape}, {_NUMPY.get(spec.dtype, f'np.{spec.dtype}')})"
    lines = "".join(f"    {json.dumps(name)}: {value},\n" for name, value in arrays.items())
    output = json.dumps(next(iter(deployment.outputs)))
    program = _CLIENT.format(arrays=lines, address=grpc_address, model=TRANSFORMER, output=output)
    return program if "ml_dtypes" in lines else program.replace("ml_dtypes, ", "")
