import re
import subprocess
import sys
from importlib.metadata import files

import pytest

from tests.cases import attention, rope
from trt_attn import TrtAttnError
from trt_attn.plugins.cuda import catalogue, compiler
from trt_attn.plugins.cuda.plan import plan
from trt_attn.plugins.cuda.variant import Target

_ONE_KERNEL = """
from trt_attn.ops import FlashAttention
from trt_attn.ops.contract import Spec
from trt_attn.plugins.cuda import compiler, plan, variant
each = plan.plan(FlashAttention(), [Spec("bf16", (1, 1, 1, 64))] * 3, variant.Target.of("sm_80"))[0]
"""


def first_variant(case, arch="sm_80"):
    return plan(case.op, case.specs, Target.of(arch))[0]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRT_ATTN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90a", "sm_100", "sm_120"])
def test_no_spills_notes_or_warnings_at_the_usual_head_sizes(arch):
    others = [attention("fp16", heads=24, dim=128), attention("fp32", heads=24, dim=128), attention(heads=24, dim=64)]
    for node in catalogue.flux_nodes(Target.of(arch)) + [(case.op, case.specs) for case in others]:
        for kernel in (each for variant in catalogue.every_variant(node, arch) for each in variant.kernels):
            binary = compiler.compile_variant(kernel)
            assert (kernel.name, binary.spilled_bytes, binary.notes) == (kernel.name, 0, [])
            assert "warning" not in binary.log


def test_a_spill_and_a_serialised_wgmma_would_be_seen():
    def compiled(file, right, wrong):
        edited = compiler.sources() | {file: compiler.sources()[file].replace(right, wrong)}
        return compiler.run_nvrtc(first_variant(attention(dim=128), "sm_90a"), edited)

    assert compiled("hopper.cuh", "u32 232", "u32 168").spilled_bytes > 0
    assert compiled("hopper.cuh", '"wgmma.fence.sync.aligned;"', '""').notes


def test_the_hopper_roles_share_exactly_the_registers_that_the_block_starts_with():
    """Asking for more would hang, which the interpreter cannot show."""
    for precision in ("bf16", "fp8"):
        for dim in (64, 128):
            binary = compiler.compile_variant(first_variant(attention(dim=dim, precision=precision), "sm_90a"))
            asked = dict(re.findall(r"setmaxnreg\.(inc|dec)\S* (\d+)", binary.ptx))
            assert int(asked["dec"]) + 2 * int(asked["inc"]) == 3 * binary.registers


@pytest.mark.parametrize(
    ("precision", "start", "end"),
    [("bf16", "DEPBAR.LE gsb0, 0x1", "DEPBAR.LE gsb0, 0x0"), ("fp8", "BAR.SYNC", "BAR.ARV")],
)
def test_ptxas_leaves_the_hopper_softmax_where_it_overlaps_a_product(tmp_path, precision, start, end):
    binary = compiler.compile_variant(first_variant(attention(dim=128, precision=precision), "sm_90a"))
    (tmp_path / "kernel.cubin").write_bytes(binary.cubin)
    nvdisasm = next(path.locate() for path in files("nvidia-cuda-nvdisasm") if path.name == "nvdisasm")
    listing = subprocess.run([nvdisasm, "-c", tmp_path / "kernel.cubin"], capture_output=True, text=True).stdout
    spans = re.findall(f"(?s){start}((?:(?!{start}).)*?){end}", listing)
    assert [span.count("MUFU.EX2") >= 64 for span in spans if "MUFU.EX2" in span] == [True, True]  # Both loops.


def test_the_16_bit_rope_kernel_moves_16_bytes_at_a_time():
    ptx = compiler.compile_variant(first_variant(rope(heads=24, text=1))).ptx
    accesses = [line for line in ptx.splitlines() if "ld.global" in line or "st.global" in line]
    assert accesses
    assert all(".v4." in line or ".v2.b64" in line for line in accesses)


def test_a_second_use_does_not_compile(cache, monkeypatch):
    first = compiler.compile_variant(first_variant(rope()))
    monkeypatch.setattr(compiler, "run_nvrtc", None)
    assert compiler.compile_variant(first_variant(rope())) == first


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-40], lambda data: data[:200] + b"x" * 9 + data[209:], lambda _: b""]
)
def test_a_damaged_entry_is_rebuilt(cache, damage):
    variant = first_variant(rope())
    good = compiler.compile_variant(variant)
    path = compiler.cache_path(variant)
    path.write_bytes(damage(path.read_bytes()))
    assert compiler.compile_variant(variant).cubin == good.cubin


def test_the_key_covers_attributes_architecture_source_and_compiler(monkeypatch):
    variant = first_variant(rope())
    paths = [
        compiler.cache_path(each) for each in (variant, first_variant(rope(eps=1e-5)), first_variant(rope(), "sm_89"))
    ]
    edited = compiler.sources() | {"numbers.cuh": ""}
    for name, value in (("sources", edited), ("nvrtc_version", (99, 0))):
        monkeypatch.setattr(compiler, name, lambda value=value: value)
        paths.append(compiler.cache_path(variant))
    assert len(set(paths)) == 5


def test_processes_that_race_all_get_a_whole_entry(cache):
    script = (
        f"import hashlib\n{_ONE_KERNEL}"
        "print(*{hashlib.sha256(compiler.compile_variant(each).cubin).hexdigest() for _ in range(20)})"
    )
    processes = [subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) for _ in range(4)]
    hashes = [process.communicate()[0].split() for process in processes]
    assert len(hashes[0]) == 1
    assert hashes == hashes[:1] * 4
    assert [path.suffix for path in cache.iterdir()] == [".zip"]


def test_compiles_after_another_library_has_loaded_nvrtc(cache):
    library = next(path.locate() for path in files("nvidia-cuda-nvrtc") if path.name == "libnvrtc.so.13")
    script = "import ctypes, sys, trt_attn; ctypes.CDLL(sys.argv[1])\n" + _ONE_KERNEL + "compiler.compile_variant(each)"
    subprocess.run([sys.executable, "-c", script, library], check=True)


def test_an_unwritable_cache_only_warns(cache, caplog):
    cache.write_text("a file in the folder's place")
    assert compiler.compile_variant(first_variant(rope())).cubin.startswith(b"\x7fELF")
    assert "Set TRT_ATTN_CACHE" in caplog.text


@pytest.mark.parametrize(
    ("case", "arch", "message"),
    [
        (attention(dim=100), "sm_80", "no kernel for head size 100"),
        (attention(dim=520), "sm_80", "no kernel for head size 520"),
        (rope(dim=12), "sm_80", "no kernel for head size 12"),
        (attention(), "sm_75", "need sm_80"),
        (attention(), "sm_80 -lineinfo", "Unknown architecture"),
    ],
)
def test_what_has_no_kernel_is_refused_by_name(case, arch, message):
    with pytest.raises(TrtAttnError, match=message):
        first_variant(case, arch)
