"""PyTorch tensors through tritonclient, and OpenAI's client."""

import shutil
from contextlib import ExitStack
from importlib import import_module

import numpy as np
import torch

from tests.formats.edits import forget_digests
from trt_attn.serving.encoding import encode


def infer(server, protocol, model, arrays):
    """The outputs as numpy arrays, and the version that answered."""
    from tritonclient.utils import np_to_triton_dtype

    triton = import_module(f"tritonclient.{protocol}")
    inputs = [
        triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
        for name, x in arrays.items()
    ]
    patience = {"network_timeout": 300, "connection_timeout": 300} if protocol == "http" else {}
    with triton.InferenceServerClient(getattr(server, protocol), **patience) as client:
        result = client.infer(model, inputs)
    response = result.get_response() if protocol == "http" else result.get_response(as_json=True)
    return {each["name"]: result.as_numpy(each["name"]) for each in response["outputs"]}, int(response["model_version"])


def to_numpy(tensor):
    import ml_dtypes

    narrow = tensor.dtype == torch.bfloat16
    return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if narrow else tensor.numpy()


def sample(server, protocol, feed, model="transformer"):
    """The result's bytes, and the version."""
    outputs, version = infer(server, protocol, model, {name: to_numpy(x) for name, x in feed.items()})
    return outputs["sample"].tobytes(), version


def _draw(server, protocol="grpc", prompt="a red boat", lora="", **settings):
    kinds = {"guidance": np.float32, "seed": np.int64}
    settings = {"width": 64, "height": 48, "steps": 2, "seed": 5} | settings
    arrays = {name: kinds.get(name, np.int32)([x]) for name, x in settings.items() if x is not None}
    text = np.frombuffer(prompt if isinstance(prompt, bytes) else prompt.encode(), np.uint8)
    arrays |= {"lora": np.frombuffer(lora.encode(), np.uint8)} if lora else {}
    return infer(server, protocol, "text_to_image", arrays | {"prompt": text})


def image(*arguments, **settings):
    """The PNG and its seed."""
    outputs, _ = _draw(*arguments, **settings)
    return outputs["png"].tobytes(), outputs["seed"].item()


def image_and_versions(*arguments, **settings):
    """The PNG, the version that Triton names, and the one that the model names."""
    outputs, version = _draw(*arguments, **settings)
    return outputs["png"].tobytes(), version, outputs["version"].item()


def openai_client(server, key="none"):
    """It does not retry, which would hide a lost request."""
    import openai

    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"http://{server.api}/v1", api_key=key, max_retries=0, http_client=direct)


def with_other_weights(bundle, parent):
    changed = shutil.copytree(bundle, parent / "changed")
    with (changed / "model.onnx.data").open("r+b") as file:
        file.seek(-128, 2)
        file.write(b"\x3f" * 128)
    forget_digests(changed)
    return changed


def worker_for(folder):
    """What `text_to_image` would load of a repository, on the CPU of this process."""
    import diffusers
    import transformers

    from trt_attn.backends.gpu_plan import GpuPlan
    from trt_attn.serving.rollout import Release
    from trt_attn.serving.worker import Worker

    paths = map(Release.read(folder).path, ("text_to_image", "transformer"))
    with ExitStack() as restore:  # A worker silences both for good.
        for output in (diffusers.utils.logging, transformers.utils.logging):
            restore.callback(output.set_verbosity, output.get_verbosity())
        return Worker(*paths, torch.device("cpu"), GpuPlan({}), lambda: None)


def draw(worker, prompt="a boat", skips=True, **settings):
    worker.choose(b"", skips)
    settings = {"width": 64, "height": 48, "steps": 2, "seed": 1} | settings
    return worker.generator.generate(*worker.generator.arguments_for(prompt.encode(), **settings))


def png_of(generator, *arguments, **settings):
    """The file that the server would give for a request."""
    return encode(generator.generate(*generator.arguments_for(*arguments, **settings)), "png")
