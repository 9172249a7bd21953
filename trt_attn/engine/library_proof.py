"""Proves the C++ plugin library on this TensorRT and GPU, with a one-op engine for each kind of node in a graph.

The library declares TensorRT's interfaces itself, so a mismatch could crash the process. For `--launcher auto` the
proof therefore runs in a subprocess.
"""

import hashlib
import logging
import pickle
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import onnx_ir as ir

from trt_attn import progress, staging
from trt_attn.backends import devices
from trt_attn.backends.tensorrt.attention_options import AttentionBuildOptions
from trt_attn.backends.tensorrt.backend import build_runner
from trt_attn.backends.tensorrt.toolchain import Toolchain, full_tensorrt
from trt_attn.errors import RequirementError
from trt_attn.ops.contract import Node, Spec
from trt_attn.ops.nodes import single_node_model
from trt_attn.plugins.cuda import compiler
from trt_attn.plugins.cuda.device import Gpu
from trt_attn.plugins.tensorrt import library, library_path

log = logging.getLogger(__name__)

_TIMEOUT = 600


def proven_launcher(asked: str, nodes: Sequence[Node], toolchain: Toolchain) -> str:
    """The launcher to build with. If the library fails, `auto` gives `aot` with a warning, and `library` an error."""
    if asked not in ("auto", "library"):
        return asked
    assert toolchain.gpu is not None
    for node in nodes:  # A kernel that fails here would fail under any launcher.
        library.plugin_fields(node, toolchain.gpu)
    try:
        devices.cuda(toolchain.gpu.index)
        if not (passed := _verdict_path(nodes, toolchain)).exists():
            with progress.task("Proving the plugin library"):
                (prove_in_subprocess if asked == "auto" else prove)(nodes, toolchain.gpu)
            with suppress(OSError), staging.whole_file(passed) as file:  # A failure may be transient, so is not stored.
                file.write_text("passed")
    except RequirementError as error:
        cause = f"The plugin library could not be proved here: {str(error).rstrip('.')}."
        if asked == "library":
            raise RequirementError(f"{cause} Use --launcher aot.") from error
        log.warning("%s Using --launcher aot, whose kernels get 48 KB of shared memory and are slower.", cause)
        return "aot"
    return "library"


def prove(nodes: Sequence[Node], gpu: Gpu) -> None:
    """Build, serialise, load and run each node. Raises RequirementError unless its outputs match float64."""
    toolchain = full_tensorrt("The plugin library", "", gpu)
    for op, specs in nodes:
        inputs = op.sample_inputs(specs)
        feed, declared, profile = dict(zip(op.INPUTS, inputs, strict=False)), [], {}
        for (name, tensor), spec in zip(feed.items(), specs, strict=True):
            axes = [(size, known is None) for size, known in zip(tensor.shape, spec.shape, strict=True)]
            declared.append(
                Spec(spec.dtype, tuple(ir.SymbolicDim(None) if dynamic else size for size, dynamic in axes))
            )
            largest = [2 * size if dynamic else size for size, dynamic in axes]
            profile[name] = [list(tensor.shape), list(tensor.shape), largest]
        model = single_node_model(op, declared)
        outputs = build_runner(model, profile, toolchain, AttentionBuildOptions("plugin", "library")).infer(feed)
        for name, check in zip(op.output_names, op.tolerance_checks(inputs), strict=True):
            if not (verdict := check(outputs[name].cpu())):
                raise RequirementError(
                    f"{op.name}'s {verdict.measure} of {name} is {verdict.value:.3g}, above {verdict.limit:.3g}"
                )


def prove_in_subprocess(nodes: Sequence[Node], gpu: Gpu) -> None:
    """Run `prove` in a subprocess, so that a crash or a hang also becomes a RequirementError."""
    command = [sys.executable, "-P", "-c", f"from {__name__} import _main; _main()"]
    try:
        child = subprocess.run(command, input=pickle.dumps((nodes, gpu)), capture_output=True, timeout=_TIMEOUT)
    except subprocess.TimeoutExpired as error:
        raise RequirementError(f"it gave no result within {_TIMEOUT} s") from error
    except OSError as error:
        raise RequirementError(f"a second Python could not start ({error}); --launcher library needs none") from error
    stderr = child.stderr.decode(errors="replace").strip()
    log.debug("The proof's output: %s", stderr)
    if child.returncode < 0:
        raise RequirementError(f"it crashed with {signal.Signals(-child.returncode).name}")
    if child.returncode:
        raise RequirementError(stderr.rpartition("\n")[2])


def _verdict_path(nodes: Sequence[Node], toolchain: Toolchain) -> Path:
    assert toolchain.gpu is not None
    facts = (toolchain.identity(), toolchain.gpu.driver_version, compiler.fingerprint(), nodes)
    key = hashlib.sha256(Path(library_path()).read_bytes() + repr(facts).encode()).hexdigest()[:20]
    return compiler.cache_folder() / f"plugin_library-{key}.verdict"


def _main() -> None:
    try:
        prove(*pickle.load(sys.stdin.buffer))
    except RequirementError as failure:
        sys.exit(" ".join(str(failure).split()))
