"""This installation of trt-attn as a wheel, so that a repository with Python models needs no checkout to run."""

import platform
from importlib import metadata
from pathlib import Path
from zipfile import ZIP_STORED, BadZipFile, ZipFile

from wheel.wheelfile import WheelFile

import trt_attn
from trt_attn import exporter, plugins

_TAG = f"py3-none-linux_{platform.machine()}"  # The op library does not link to Python.
WHEEL, PINS = f"trt_attn-{trt_attn.__version__}-{_TAG}.whl", "constraints.txt"
# An image's bits depend on these, so a container must not take whichever is newest when it starts.
_PINNED = ("diffusers", "onnxruntime", "onnxruntime-gpu", "torch", "transformers")


def write(folder: Path, repository: Path) -> None:
    """Write the pins into `folder`, and the wheel too unless the repository has the same one."""
    files: dict[str, bytes] = {}
    for package in (trt_attn, exporter, plugins):  # In a checkout these lie side by side.
        root = Path(package.__path__[0])
        for file in sorted(root.rglob("*")):
            if file.is_file() and not {"__pycache__", "csrc"} & set(file.relative_to(root).parts):
                files[f"{package.__name__.replace('.', '/')}/{file.relative_to(root)}"] = file.read_bytes()

    info = f"trt_attn-{trt_attn.__version__}.dist-info"
    installed = metadata.distribution("trt-attn")
    lines = ["Metadata-Version: 2.1", "Name: trt-attn", f"Version: {trt_attn.__version__}"]
    for key in ("Requires-Python", "Requires-Dist", "Provides-Extra"):
        lines += [f"{key}: {value}" for value in installed.metadata.get_all(key, [])]
    files[f"{info}/METADATA"] = "".join(f"{line}\n" for line in lines).encode()
    files[f"{info}/WHEEL"] = f"Wheel-Version: 1.0\nGenerator: trt-attn\nRoot-Is-Purelib: false\nTag: {_TAG}\n".encode()
    files[f"{info}/entry_points.txt"] = (installed.read_text("entry_points.txt") or "").encode()
    if _content(repository / WHEEL) != files:
        with WheelFile(folder / WHEEL, "w", ZIP_STORED) as wheel:  # Compressing would be most of a small deploy's time.
            for name, content in files.items():
                wheel.writestr(name, content)
    # Without a build's label, such as +cpu, since the container may have a GPU.
    pins = {name: dist.version.partition("+")[0] for name in _PINNED for dist in metadata.distributions(name=name)}
    (folder / PINS).write_text("".join(f"{name}=={version}\n" for name, version in pins.items()))


def _content(wheel: Path) -> dict[str, bytes] | None:
    """The wheel's files but its RECORD, or None if it is missing or damaged."""
    try:
        with ZipFile(wheel) as archive:
            return {name: archive.read(name) for name in archive.namelist() if not name.endswith(".dist-info/RECORD")}
    except (FileNotFoundError, BadZipFile):
        return None
