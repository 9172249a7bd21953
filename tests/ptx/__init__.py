"""A NumPy interpreter for PTX, which runs our kernels where there is no GPU.

Each instruction acts on the 32 lanes of one warp. Warps run one at a time, each as far as it can, and asynchronous
work completes only at its wait, so nothing is hidden by lucky timing. It raises `Trap` on:

- any instruction, mode or directive that it does not model, when the PTX is loaded;
- out-of-bounds and misaligned access, reads of unwritten memory, and writes to an input;
- shared-memory races between warps, missing waits and fences, divergent warp-wide instructions, and deadlock;
- an arrival at an mbarrier by some lanes, while others of the warp may still be waiting or using shared memory;
- wrong transaction counts, tensor maps that the driver would refuse, and a block that exits before its peer is done.

It cannot show speed, the hardware's exact rounding, other races between the lanes of one warp, or faults in ptxas.

    parser.py   text to instructions         arithmetic.py  register instructions
    decode.py   opcode table and operands    transfers.py   loads, stores and copies
    machine.py  warps, blocks, clusters      sync.py        branches, barriers and fences
    memory.py   memories and their checks    tensor.py      mma and wgmma
                                             bulk.py        tensor maps and bulk copies
"""

from tests.ptx import arithmetic, bulk, sync, tensor, transfers  # noqa: F401 (they fill the opcode table)
from tests.ptx.bulk import TiledMap
from tests.ptx.machine import Program
from tests.ptx.memory import GlobalMemory, Profile, Trap

__all__ = ["GlobalMemory", "Profile", "Program", "TiledMap", "Trap"]
