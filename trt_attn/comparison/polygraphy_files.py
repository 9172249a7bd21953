"""Files for `polygraphy run --load-inputs` and `--load-outputs`."""

import shlex
from collections.abc import Mapping
from pathlib import Path

import torch
from polygraphy.comparator import RunResults
from polygraphy.json import save_json
from torch import Tensor

from trt_attn import staging
from trt_attn.backends.runner import Feed
from trt_attn.comparison.comparator import Case
from trt_attn.comparison.tolerances import Tolerance
from trt_attn.formats.bundle import GRAPH, Bundle


def save_inputs(feed: Feed, path: Path) -> None:
    """Save `feed` with bf16 as fp32 tensors: NumPy has no bf16, and Polygraphy can narrow a tensor but not an array."""
    arrays = {name: x.float() if x.dtype == torch.bfloat16 else x.contiguous().numpy() for name, x in feed.items()}
    with staging.whole_file(path) as file:
        save_json([arrays], str(file))


def save_outputs(outputs: Feed, path: Path) -> None:
    results = RunResults()
    results.add([{name: x.float().contiguous().numpy() for name, x in outputs.items()}], runner_name="pytorch")
    with staging.whole_file(path) as file:
        results.save(str(file))


def command(bundle: Bundle, backend: str, files: Mapping[str, Path], whole: Case) -> str:
    """The `polygraphy run` command. Its tolerance follows PyTorch's largest error, as the default suits only fp32."""
    atol = max(_limit(x.double(), whole.baseline[name]) for name, x in whole.reference.items())
    words = ["polygraphy", "run", bundle.path / GRAPH, f"--trt-attn-{backend}"]
    words += ["--load-inputs", files.get("--save-inputs", "INPUTS.json"), "--load-outputs", files["--save-outputs"]]
    return shlex.join(map(str, [*words, "--atol", f"{atol:.2g}", "--rtol", 0]))


def _limit(reference: Tensor, baseline: Tensor) -> float:
    largest, pytorch_error = (x.abs().nan_to_num(0, 0).max().item() for x in (reference, baseline.double() - reference))
    return largest and Tolerance().limit(pytorch_error / largest) * largest
