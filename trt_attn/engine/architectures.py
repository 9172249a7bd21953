"""Which GPUs an engine is for, and whether they have its bundle's formats."""

import logging
from collections.abc import Sequence

from trt_attn.backends.tensorrt.toolchain import Toolchain
from trt_attn.errors import InputError, RequirementError
from trt_attn.formats.bundle import Bundle
from trt_attn.quantization.hardware import OLDEST_CAPABILITY, capability, formats_for

log = logging.getLogger(__name__)


def checked_archs(bundle: Bundle, toolchain: Toolchain, asked: Sequence[str]) -> list[str]:
    """The sorted architectures for TensorRT-RTX. Raises TrtAttnError if one is unknown or lacks a bundle's format."""
    formats = bundle.manifest.formats()
    known = [] if toolchain.gpu else toolchain.rtx_archs()
    if unknown := [arch for arch in asked if arch not in known]:
        raise InputError(
            f"TensorRT-RTX cannot build for --arch {unknown[0]}; use one of: {', '.join(known)}. "
            "For any other GPU, build on it with TensorRT."
        )
    for arch in [toolchain.gpu.arch] if toolchain.gpu else asked:
        if lacking := [format for format in formats if format not in formats_for(arch)]:
            usable = " or ".join(formats_for(arch))
            raise RequirementError(
                f"{bundle.path} has {lacking[0]} layers, which need sm_{OLDEST_CAPABILITY[lacking[0]]} or later, "
                f"not {arch}. Export {f'with --quantize {usable}' if usable else 'without --quantize'} for that GPU."
            )
    if formats and not (toolchain.gpu or asked):  # TensorRT-RTX drops older GPUs without a warning.
        oldest = max(OLDEST_CAPABILITY[format] for format in formats)
        log.warning(
            "With %s layers, this engine needs sm_%d or later. --arch names its GPUs.", " and ".join(formats), oldest
        )
    return sorted(set(asked), key=capability)
