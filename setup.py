"""Builds the two C++ libraries. Everything else about the package is in pyproject.toml."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("plugins/csrc")
EXPORTS = SOURCES / "exports.map"
LINK_FLAGS = [
    "-pthread",
    "-ldl",
    # The host may have loaded an older libstdc++ than the compiler's, so each library has a private copy of what it
    # uses. libgcc_s stays shared: a process needs a single unwinder, and its interface is far older.
    "-static-libstdc++",
    f"-Wl,--version-script={EXPORTS},--gc-sections",
    # TensorRT's registry and ONNX Runtime's domains point into the libraries until the process ends.
    "-Wl,-z,nodelete",
]


class BuildPlainLibraries(build_ext):
    """Compiles each file once, side by side. A library is loaded, not imported, so its name has no Python version."""

    def build_extensions(self) -> None:
        compile_all, objects = self.compiler.compile, {}

        def compile_each(sources: list[str], **options: object) -> list[str]:
            new = [source for source in sources if source not in objects]
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                objects.update(zip(new, pool.map(lambda source: compile_all([source], **options)[0], new), strict=True))
            return [objects[source] for source in sources]

        self.compiler.compile = compile_each
        super().build_extensions()

    def get_ext_filename(self, fullname: str) -> str:
        return f"{Path(*fullname.split('.'))}.so"


def library(name: str, folders: list[str], *link_flags: str) -> Extension:
    return Extension(
        f"trt_attn.plugins.{name}",
        sources=sorted(str(file) for folder in folders for file in SOURCES.glob(f"{folder}/*.cc")),
        depends=sorted(map(str, [*SOURCES.glob("*/*.h"), EXPORTS])),
        include_dirs=[str(SOURCES)],
        extra_compile_args=["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fvisibility=hidden", "-Wextra"],
        extra_link_args=[*LINK_FLAGS, *link_flags],
        language="c++",
    )


setup(
    ext_modules=[
        library("ort.libtrt_attn_ops", ["core", "cpu", "ort"]),
        # csrc/tensorrt/library.cc says why it looks for TensorRT's wheel.
        library("tensorrt.libtrt_attn_plugins", ["core", "tensorrt"], "-Wl,-rpath,$ORIGIN/../../../tensorrt_libs"),
    ],
    cmdclass={"build_ext": BuildPlainLibraries},
)
