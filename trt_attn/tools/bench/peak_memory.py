"""Peak memory as the system sees it, since TensorRT and ONNX Runtime allocate outside PyTorch's allocator."""

import ctypes
import gc
import threading
from collections.abc import Callable
from contextlib import suppress

import psutil
import torch

_INTERVAL = 0.0005  # seconds between samples


class PeakMemory:
    """Measures growth since construction: of this process's resident memory, or of the memory in use on a GPU."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._process = device, psutil.Process()
        self._release_unused()
        self._baseline = self._in_use()

    def during(self, work: Callable[[], object]) -> int:
        """Run `work`, and return the most bytes held meanwhile. What loading or compiling freed is not counted."""
        self._release_unused()
        samples, finished = [self._in_use()], threading.Event()

        def watch() -> None:
            while not finished.wait(_INTERVAL):
                samples.append(self._in_use())

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            work()
        finally:
            finished.set()
            watcher.join()
        return max(*samples, self._in_use()) - self._baseline

    def _in_use(self) -> int:
        if self._device.type != "cuda":
            return self._process.memory_info().rss
        free, total = torch.cuda.mem_get_info(self._device)
        return total - free

    def _release_unused(self) -> None:
        gc.collect()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
        with suppress(AttributeError):  # Only glibc has it.
            ctypes.CDLL(None).malloc_trim(0)
