"""Running a repository in NVIDIA's Triton container."""

import json
import shlex
from pathlib import Path

from trt_attn.deployment.wheel import PINS, WHEEL
from trt_attn.formats import repository
from trt_attn.formats.repository import Deployment
from trt_attn.serving import KEY_VARIABLE, STOP_SECONDS

IMAGE, TENSORRT = "nvcr.io/nvidia/tritonserver:26.10-py3", "11.4.0"
DOCKERFILE = "Dockerfile"
_MOUNT, _TAG = "/models", "trt-attn-server"


def write_dockerfile(scratch: Path, folder: Path, deployment: Deployment) -> None:
    """Into `scratch`, whose top-level files are about to join those of the repository `folder`.

    The image holds the software, and the repository is mounted, so that `deploy` and `rollback` reach a running one.
    """
    lines = ["# Each trt-attn deploy writes this file again.", f"FROM {IMAGE}"]
    if any((each / WHEEL).is_file() for each in (scratch, folder)):
        packages = [f"./{WHEEL}"]
        if deployment.backend == "python" and deployment.tensorrt:
            packages = [f"./{WHEEL}[cupy,tensorrt]", f"tensorrt-cu13=={deployment.tensorrt}"]
        # Qwen's processors need it, in Qwen-Image-Edit and FLUX.3. A rollback may go to any version.
        processors = f"{repository.TEXT_TO_IMAGE}/**/{repository.PIPELINE}/*/*processor_config.json"
        if any(any(each.glob(processors)) for each in (scratch, folder)):
            packages.append("torchvision")
        install = ["pip", "install", "--no-cache-dir", "--break-system-packages", "--constraint", PINS, *packages]
        lines += ["WORKDIR /opt/trt-attn", f"COPY {WHEEL} {PINS} ./", f"RUN {json.dumps(install)}", "EXPOSE 8000-8003"]
        server = ["trt-attn", "serve", _MOUNT, "--host", "0.0.0.0", "--api-port", "8003"]
    else:
        lines += ["EXPOSE 8000-8002"]
        has_plugins = (scratch / repository.PLUGIN_LIBRARY).is_file()
        server = ["tritonserver", *repository.server_flags(scratch if has_plugins else folder, _MOUNT)]
    lines += [f"WORKDIR {_MOUNT}", f"CMD {json.dumps(server)}"]
    (scratch / DOCKERFILE).write_text("".join(f"{line}\n" for line in lines))
    (scratch / ".dockerignore").write_text(f"*\n!{WHEEL}\n!{PINS}\n")  # Docker would otherwise be sent the weights.


def command(folder: Path) -> str:
    """Builds the image and runs it. Like `serve`, it publishes the ports on loopback only."""
    # --volume cannot take a path with a colon. --mount is CSV, where a quoted field can hold anything.
    source = f"source={folder.resolve()}"
    if "," in source or '"' in source:
        source = '"{}"'.format(source.replace('"', '""'))
    run = ["docker", "run", "--rm", "--gpus", "all", "--shm-size", "1g", "--stop-timeout", str(STOP_SECONDS + 5)]
    if (folder / WHEEL).is_file():
        run += ["-p", "127.0.0.1:8000-8003:8000-8003", "--env", KEY_VARIABLE]
    else:
        run += ["-p", "127.0.0.1:8000-8002:8000-8002"]
    run += ["--mount", f"type=bind,{source},target={_MOUNT},readonly", _TAG]
    return f"{shlex.join(['docker', 'build', '--tag', _TAG, str(folder.resolve())])} && {shlex.join(run)}"
