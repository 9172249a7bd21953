"""TensorRT's timings of its tactics, saved so that every engine of a build, and every later build, reuses them."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trt_attn import staging
from trt_attn.backends.tensorrt.toolchain import Toolchain
from trt_attn.plugins.cuda import compiler

log = logging.getLogger(__name__)


def path_for(toolchain: Toolchain) -> Path:
    """The timing cache's path, which depends on the TensorRT version, the GPU, the driver and our kernels' version."""
    assert toolchain.gpu is not None
    facts = toolchain.identity(), toolchain.gpu.driver_version, compiler.fingerprint()
    return compiler.cache_folder() / f"tensorrt-{hashlib.sha256(repr(facts).encode()).hexdigest()[:20]}.timings"


@contextmanager
def attached(config: Any, toolchain: Toolchain) -> Iterator[None]:
    """Give the saved timings to a builder config, and save them with the new ones if the block succeeds."""
    if toolchain.gpu is None:  # TensorRT-RTX times nothing.
        yield
        return
    path, saved = path_for(toolchain), b""
    with suppress(OSError):
        saved = path.read_bytes()
    cache = config.create_timing_cache(saved)
    if cache is None or not config.set_timing_cache(cache, False):
        log.info("TensorRT cannot use the timings in %s, so it times its tactics again.", path)
        cache = config.create_timing_cache(b"")
        config.set_timing_cache(cache, False)
    yield
    with suppress(OSError), staging.whole_file(path) as file:  # The cache folder may be read-only.
        file.write_bytes(memoryview(cache.serialize()))


def forget(toolchain: Toolchain) -> None:
    """Remove the saved timings, which would make the next build choose the same tactics."""
    with suppress(OSError):
        path_for(toolchain).unlink()
