"""Running a repository in NVIDIA's Triton container."""

import shlex
from pathlib import Path

from trt_attn.deployment.wheel import PINS, WHEEL
from trt_attn.formats import repository

IMAGE, TENSORRT = "nvcr.io/nvidia/tritonserver:26.10-py3", "11.4.0"
_MOUNT = "/models"


def command(folder: Path) -> str:
    """The `docker run` line for a repository. Like `serve`, it publishes the ports on loopback only."""
    deployment = repository.latest(folder)
    assert deployment is not None
    # --volume cannot take a path with a colon. --mount is CSV, where a quoted field can hold anything.
    source = f"source={folder.resolve()}"
    if "," in source or '"' in source:
        source = '"{}"'.format(source.replace('"', '""'))
    words = ["docker", "run", "--rm", "--gpus", "all", "--shm-size", "1g", "-p", "127.0.0.1:8000-8002:8000-8002"]
    words += ["--mount", f"type=bind,{source},target={_MOUNT},readonly", "--workdir", _MOUNT, IMAGE]
    server = ["tritonserver", *repository.server_flags(folder, _MOUNT)]
    if not (folder / WHEEL).is_file():
        return shlex.join([*words, *server])
    install = ["pip", "install", "--break-system-packages", "--constraint", PINS, f"./{WHEEL}"]
    if deployment.backend == "python" and deployment.tensorrt:
        install[-1:] = [f"./{WHEEL}[cupy,tensorrt]", f"tensorrt-cu13=={deployment.tensorrt}"]
    script = " ".join(f'"{word}"' if "[" in word else word for word in (*install, "&&", "exec", *server))
    return shlex.join([*words, "sh", "-c", script])
