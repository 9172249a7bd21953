"""Finds a tritonserver, and what it needs around it."""

import os
import shlex
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from trt_attn.errors import RequirementError

_INSTALL = "-m pip install --no-deps 'nvidia-pytriton==0.7.*'"  # Its requirements would hold numpy below 2.


@dataclass(frozen=True)
class Binary:
    command: list[str]
    environment: dict[str, str]


def locate(backend: str, scratch: Path) -> Binary:
    """Find tritonserver on PATH, or else in the nvidia-pytriton wheel, whose backend is assembled in `scratch`.

    Raises RequirementError if there is no server that can run `backend` here.
    """
    # The Python backend finds its packages from the first python3 on PATH.
    environment = os.environ | _prepend("PATH", Path(sys.executable).parent)
    if on_path := shutil.which("tritonserver"):
        return Binary([str(Path(on_path).absolute())], environment)
    if backend != "python":
        raise RequirementError(
            f"This repository needs Triton's {backend} backend, and no tritonserver is on PATH. Use the "
            "Dockerfile that deploy writes, or deploy to a new folder with --backend python."
        )
    if (spec := find_spec("pytriton")) is None or spec.origin is None:
        raise RequirementError(
            "No tritonserver is on PATH. Use the Dockerfile that deploy writes, or on x86-64 install one: "
            f"{shlex.quote(sys.executable)} {_INSTALL}"
        )

    home = Path(spec.origin).with_name("tritonserver")
    version = sysconfig.get_python_version()
    stubs = home / "python_backend_stubs"
    if not (stubs / version).is_dir():
        known = sorted((stub.name for stub in stubs.iterdir()), key=lambda name: (len(name), name))
        raise RequirementError(f"nvidia-pytriton's server runs Python up to {known[-1]}, not {version}. Use that one.")
    libraries = Path(sysconfig.get_config_var("LIBDIR"))
    library = f"libpython{version}.so.1.0"
    if not (libraries / library).exists():  # The server would hang, with no message.
        raise RequirementError(
            f"Triton's Python backend needs {library}, and {libraries} has none. "
            f"Install it (apt install libpython{version}), or use a Python built with --enable-shared."
        )
    shutil.copytree(home / "backends", scratch / "backends")
    shutil.copytree(stubs / version, scratch / "backends" / "python", dirs_exist_ok=True)
    environment |= _prepend("LD_LIBRARY_PATH", home.parent.with_name("nvidia_pytriton.libs"), libraries)
    return Binary([str(home / "bin" / "tritonserver"), f"--backend-directory={scratch / 'backends'}"], environment)


def _prepend(variable: str, *folders: Path) -> dict[str, str]:
    return {variable: os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))}
