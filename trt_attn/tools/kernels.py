"""Compiles the CUDA kernels, which needs no GPU, and reports what each asks of an SM."""

import json
import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path

from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table

from trt_attn import progress, staging
from trt_attn.backends.tensorrt.pairs import joined_nodes
from trt_attn.errors import InputError
from trt_attn.formats import components
from trt_attn.formats.bundle import KERNELS, AnyPath, Bundle
from trt_attn.ops.nodes import distinct_nodes
from trt_attn.plugins.cuda import catalogue, compiler, device
from trt_attn.plugins.cuda.variant import Target, Variant, round_up
from trt_attn.plugins.ort import cuda_kernels

log = logging.getLogger(__name__)

_WARPS_PER_SM = {80: 64, 90: 64, 100: 64, 103: 64}  # Other architectures hold 48.


@dataclass(frozen=True)
class Kernel:
    name: str
    arch: str
    threads: int
    registers: int  # for each thread, at launch
    shared_bytes: int
    shared_limit: int
    spilled_bytes: int
    ptxas_notes: list[str]  # C75xx notes: ptxas had to serialise or repair wgmma
    blocks_per_sm: int
    occupancy: float  # the share of an SM's warps


@dataclass(frozen=True)
class KernelReport:
    kernels: list[Kernel]

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for arch in dict.fromkeys(kernel.arch for kernel in self.kernels):
            table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0))
            table.add_column(arch, overflow="fold")
            for name in ("Regs", "Shared", "Spills", "Occupancy"):
                table.add_column(name, justify="right", no_wrap=True)
            for kernel in self.kernels:
                if kernel.arch == arch:
                    shared = f"{kernel.shared_bytes / 1024:.0f} KB"
                    cells = kernel.registers, shared, kernel.spilled_bytes, f"{kernel.occupancy:.0%}"
                    table.add_row(" ".join([kernel.name, *kernel.ptxas_notes]), *map(str, cells))
            yield table
            yield ""


def kernels(
    *, arch: str | Sequence[str] | None = None, dump: AnyPath | None = None, bundle: AnyPath | None = None
) -> KernelReport:
    """List the variants at FLUX's shape, or those of a bundle, which then keeps them for ONNX Runtime on CUDA.

    `arch` defaults to this machine's GPUs, or to all common ones. `dump` is a folder for each kernel's PTX and cubin.

    Returns a printable report, whose `kernels` have their registers, shared memory, spills and occupancy.
    Raises `TrtAttnError` for an unknown architecture, a portable bundle or a kernel that NVRTC cannot compile.
    """
    names = [arch] if isinstance(arch, str) else arch or device.default_archs()
    targets = list(dict.fromkeys(map(Target.of, names)))
    if dump is not None:
        staging.check_writable(Path(dump, targets[0].arch, "kernel.ptx"))
    opened = None if bundle is None else Bundle.open(bundle)
    if opened and opened.manifest.options.portable:
        raise InputError(f"{opened.path} is portable, so it uses none of our kernels. Export without --portable.")
    parts = list(components.graphs(opened).values()) if opened else []
    for part, target in product(parts, targets):
        folder = part.path / KERNELS / target.arch
        if not folder.resolve().is_relative_to(part.path.resolve()):
            raise InputError(f"{folder} links to {folder.resolve()}, outside the bundle. Remove the link.")

    graphs = [part.shared_model.graph for part in parts]
    nodes = [node for graph in graphs for node in distinct_nodes(graph) + joined_nodes(graph)]
    variants = {
        kernel: target
        for target in targets
        for node in (nodes if opened else catalogue.flux_nodes(target))
        for variant in catalogue.every_variant(node, target.arch)
        for kernel in variant.kernels
    }
    report = KernelReport([])
    with progress.task("Compiling kernels", len(variants)) as advance:
        for variant, target in variants.items():
            binary = compiler.compile_variant(variant)
            report.kernels.append(_describe(variant, binary, target))
            if dump:
                for suffix, content in {"ptx": binary.ptx.encode(), "cubin": binary.cubin}.items():
                    with staging.whole_file(Path(dump, target.arch, f"{variant.name}.{suffix}")) as file:
                        file.write_bytes(content)
            advance(1)
    for part in parts:
        with part.unchanged():
            for target in targets:
                cuda_kernels.store(part.shared_model.graph, part.path / KERNELS, target.arch)
    if opened:
        log.info("Stored the kernels for ONNX Runtime in %s.", opened.path / KERNELS)
    return report


def _describe(variant: Variant, binary: compiler.Binary, target: Target) -> Kernel:
    warps, max_warps = variant.threads // 32, _WARPS_PER_SM.get(target.number, 48)
    # Each SM sub-partition has 16,384 registers, allocated in units of 256. The driver reserves 1 KB for each block.
    by_registers = 16384 // round_up(32 * binary.registers, 256) * 4 // warps
    by_shared = (target.max_shared + 1024) // round_up(variant.shared_bytes + 1024, 128)
    blocks = min(by_registers, by_shared, max_warps // warps)
    return Kernel(
        name=variant.name,
        arch=target.arch,
        threads=variant.threads,
        registers=binary.registers,
        shared_bytes=variant.shared_bytes,
        shared_limit=target.max_shared,
        spilled_bytes=binary.spilled_bytes,
        ptxas_notes=binary.notes,
        blocks_per_sm=blocks,
        occupancy=blocks * warps / max_warps,
    )
