"""For the stand-ins of libraries that launch kernels."""

import numpy as np

from tests.ptx import TiledMap


def host_arguments(memory, values, bytes_from):
    """A real launch's arguments, for the interpreter. `bytes_from` gives the buffer that starts at a host address."""
    first_scalar = next(index for index, value in enumerate(values) if value.dtype == np.int32)
    mapped, starts = list(values), {}

    def relocate(address):
        start = max(each for each in starts if each <= address)
        return starts[start] + address - start

    for index, value in enumerate(values):
        if value.dtype == np.uint64:
            starts[int(value)] = (memory.input if index < first_scalar else memory.output)(bytes_from(int(value)))
            mapped[index] = np.uint64(starts[int(value)])
        elif value.itemsize == TiledMap.itemsize:
            mapped[index] = TiledMap.from_bytes(value.tobytes(), relocate)
    return mapped
