"""The tensors of `text_to_image`, and a first request to show."""

from trt_attn.formats.repository import TEXT_TO_IMAGE, TRANSFORMER, Deployment
from trt_attn.formats.schema import TensorSpec

# Text and PNG travel as bytes. A string tensor kills the Python backend of nvidia-pytriton's server under numpy 2.
_BYTES = TensorSpec(dtype="uint8", shape=["bytes"])
REQUEST = {
    "prompt": _BYTES,
    **{name: TensorSpec(dtype="int32", shape=[1]) for name in ("width", "height", "steps")},
    "guidance": TensorSpec(dtype="fp32", shape=[1]),
    "seed": TensorSpec(dtype="int64", shape=[1]),
}
LORA = {"lora": _BYTES}  # `NAME[:SCALE],...`, optional, for both models of a bundle with LoRA inputs
RESPONSE = {"png": _BYTES, "seed": REQUEST["seed"]}

_NUMPY = {"bf16": "ml_dtypes.bfloat16", "fp16": "np.float16", "fp32": "np.float32", "bool": "bool"}
_CLIENT = """\
import ml_dtypes, numpy as np, tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype as kind
arrays = {{
{arrays}}}
inputs = [triton.InferInput(name, x.shape, kind(x.dtype)).set_data_from_numpy(x) for name, x in arrays.items()]
result = triton.InferenceServerClient("{address}").infer("{model}", inputs)
{last}
"""


def example(deployment: Deployment, images: bool, grpc_address: str) -> str:
    """A Python program that sends one request."""
    if images:
        model, last = TEXT_TO_IMAGE, 'result.as_numpy("png").tofile("image.png")'
        arrays = {"prompt": 'np.frombuffer("a lighthouse at dusk".encode(), np.uint8)', "seed": "np.int64([0])"}
    else:
        model, last = TRANSFORMER, 'print(result.as_numpy("sample").shape)'
        arrays = {}
        for name, spec in deployment.inputs.items():
            shape = list(spec.sized(deployment.warm_up))
            if deployment.batches and len(shape) == 1:  # Triton needs an axis beside the batch.
                shape.append(1)
            arrays[name] = f"np.ones({shape}, {_NUMPY[spec.dtype]})"
    lines = "".join(f'    "{name}": {value},\n' for name, value in arrays.items())
    program = _CLIENT.format(arrays=lines, address=grpc_address, model=model, last=last)
    return program if "ml_dtypes" in lines else program.replace("ml_dtypes, ", "")
