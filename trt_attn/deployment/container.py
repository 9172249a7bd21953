"""Running a repository in NVIDIA's Triton container."""

import json
import os
import shlex
from pathlib import Path

from xxhash import xxh32

from trt_attn.deployment.wheel import PINS, WHEEL
from trt_attn.formats import repository
from trt_attn.formats.repository import Deployment
from trt_attn.serving import KEY_VARIABLE, STOP_SECONDS

IMAGE, TENSORRT = "nvcr.io/nvidia/tritonserver:26.10-py3", "11.4.0"
DOCKERFILE = "Dockerfile"
_MOUNT, _STATE, _TAG = "/models", "/state", "trt-attn-server"
_EVERY_INTERFACE, _LOOPBACK = "0.0.0.0", "127.0.0.1"
_SERVE = ["trt-attn", "serve", _MOUNT, "--host", _EVERY_INTERFACE, "--api-port", "8003"]


def write_dockerfile(scratch: Path, folder: Path, deployment: Deployment) -> None:
    """Write the Dockerfile into `scratch`, whose top-level files are about to join those of the repository `folder`.

    The image holds the software, and the repository is mounted, so that `deploy` and `rollback` reach a running
    container. The image's own command opens no port without a key.
    """
    lines = ["# Each trt-attn deploy writes this file again.", f"FROM {IMAGE}"]
    if any((place / WHEEL).is_file() for place in (scratch, folder)):
        packages = [f"./{WHEEL}[serve]"]
        if deployment.tensorrt:  # Either Python model runs the engine itself.
            packages = [f"./{WHEEL}[serve,cupy,tensorrt]", f"tensorrt-cu13=={deployment.tensorrt}"]
        # Qwen's processors need torchvision, in Qwen-Image-Edit and FLUX.3. A rollback may go to any version.
        processors = f"{repository.TEXT_TO_IMAGE}/**/{repository.PIPELINE}/*/*processor_config.json"
        if any(any(place.glob(processors)) for place in (scratch, folder)):
            packages.append("torchvision")
        install = ["pip", "install", "--no-cache-dir", "--break-system-packages", "--constraint", PINS, *packages]
        lines += ["WORKDIR /opt/trt-attn", f"COPY {WHEEL} {PINS} ./", f"RUN {json.dumps(install)}", "EXPOSE 8000-8003"]
        lines += [f"# This starts only with {KEY_VARIABLE} set, or with --no-auth added."]
        server = _SERVE
    else:
        lines += [
            "EXPOSE 8000-8002",
            f"# Triton asks for no key. To open a port, change its address to {_EVERY_INTERFACE}.",
        ]
        has_plugins = (scratch / repository.PLUGIN_LIBRARY).is_file()
        server = _tritonserver(scratch if has_plugins else folder, opened=())
    lines += [f"WORKDIR {_MOUNT}", f"CMD {json.dumps(server)}"]
    (scratch / DOCKERFILE).write_text("".join(f"{line}\n" for line in lines))
    (scratch / ".dockerignore").write_text(f"*\n!{WHEEL}\n!{PINS}\n")  # Docker would otherwise be sent the weights.


def _tritonserver(folder: Path, opened: tuple[str, ...]) -> list[str]:
    """The command for Triton alone. Only the ports in `opened` can be reached from outside the container."""
    addresses = [
        f"--{name}-address={_EVERY_INTERFACE if name in opened else _LOOPBACK}" for name in ("http", "grpc", "metrics")
    ]
    return ["tritonserver", *repository.server_flags(folder, _MOUNT), *addresses]


def command(folder: Path) -> str:
    """The shell command that builds the image and runs it. Like `serve`, it publishes ports on loopback only."""
    # --volume cannot take a path with a colon. --mount is CSV, where a quoted field can hold anything.
    source = f"source={folder.resolve()}"
    if "," in source or '"' in source:
        source = '"{}"'.format(source.replace('"', '""'))
    run = ["docker", "run", "--rm", "--gpus", "all", "--shm-size", "1g", "--stop-timeout", str(STOP_SECONDS + 5)]
    if not (folder / WHEEL).is_file():  # Triton alone would answer a web page on its HTTP port, so that stays closed.
        ports, server = "8001-8002", _tritonserver(folder, opened=("grpc", "metrics"))
    elif (folder / repository.TEXT_TO_IMAGE).is_dir():  # With a key, only the API listens outside the container.
        ports, server = "8003", []
        run += ["--env", KEY_VARIABLE]
        if (deployment := repository.latest(folder)) and deployment.makes_video:  # Its jobs must outlast the container.
            volume = f"trt-attn-videos-{xxh32(os.fsencode(folder.resolve())).hexdigest()}"
            run += ["--env", f"XDG_STATE_HOME={_STATE}", "--mount", f"type=volume,source={volume},target={_STATE}"]
    else:  # Only Triton's own ports serve this repository, and they take no key.
        ports, server = "8000-8002", [*_SERVE, "--no-auth"]
    run += [
        "-p",
        f"{_LOOPBACK}:{ports}:{ports}",
        "--mount",
        f"type=bind,{source},target={_MOUNT},readonly",
        _TAG,
        *server,
    ]
    return f"{shlex.join(['docker', 'build', '--tag', _TAG, str(folder.resolve())])} && {shlex.join(run)}"
