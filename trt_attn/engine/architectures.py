"""Which GPUs an engine is for, and whether they have its bundle's formats."""

import logging
from collections.abc import Sequence

from trt_attn.backends.tensorrt.toolchain import Toolchain
from trt_attn.errors import InputError, RequirementError
from trt_attn.formats.bundle import Bundle

log = logging.getLogger(__name__)

_OLDEST = {"fp8": 89, "int8": 80, "nvfp4": 100}  # compute capability


def checked_archs(bundle: Bundle, toolchain: Toolchain, asked: Sequence[str]) -> list[str]:
    """Those to name to TensorRT-RTX, in order. Raises TrtAttnError for an unknown one, or one that lacks a format."""
    formats = bundle.manifest.formats()
    known = [] if toolchain.gpu else toolchain.rtx_archs()
    for arch in (arch for arch in asked if arch not in known):
        raise InputError(
            f"TensorRT-RTX cannot build for --arch {arch}; use one of: {', '.join(known)}. "
            "For any other GPU, build on it with TensorRT."
        )
    for arch in [toolchain.gpu.arch] if toolchain.gpu else asked:
        for format in (format for format in formats if _number(arch) < _OLDEST[format]):
            usable = " or ".join(each for each, oldest in _OLDEST.items() if _number(arch) >= oldest)
            raise RequirementError(
                f"{bundle.path} has {format} layers, which need sm_{_OLDEST[format]} or later, not {arch}. "
                f"Export {f'with --quantize {usable}' if usable else 'without --quantize'} for that GPU."
            )
    if formats and not (toolchain.gpu or asked):  # TensorRT-RTX drops the others without a warning.
        oldest = max(_OLDEST[format] for format in formats)
        log.warning(
            "With %s layers, this engine needs sm_%d or later. --arch names its GPUs.", " and ".join(formats), oldest
        )
    return sorted(set(asked), key=_number)


def _number(arch: str) -> int:
    return int("".join(filter(str.isdecimal, arch)))
