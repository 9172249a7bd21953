import re
import subprocess
import sys
from importlib.metadata import files

import pytest

from tests.cases import Case, attention, pair, rope, rope_of_models, sparse
from tests.gradients import backward_node
from tests.plugins.cuda import main_loop, sass
from trt_attn import TrtAttnError
from trt_attn.ops.contract import Spec
from trt_attn.ops.norm_rope_attention import NormRopeAttention
from trt_attn.plugins.cuda import catalogue, compiler
from trt_attn.plugins.cuda.plan import plan
from trt_attn.plugins.cuda.variant import Target

pytestmark = pytest.mark.slow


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
    nodes = [(case.op, case.specs) for case in others] + [backward_node(others[1])]
    for node in catalogue.flux_nodes(Target.of(arch)) + nodes:
        for kernel in (each for variant in catalogue.every_variant(node, arch) for each in variant.kernels):
            binary = compiler.compile_variant(kernel)
            assert (kernel.name, binary.spilled_bytes, binary.notes) == (kernel.name, 0, [])
            assert "warning" not in binary.log


@pytest.mark.parametrize("model", ["MiniMax-H3", "Z-Image", "Stable Diffusion 3.5"])
def test_the_pair_with_other_tables_and_a_key_mask_has_no_spills_or_notes(model):
    case = pair(rope_of_models(batch=2, tokens=8, heads=24)[model])
    for kernel in first_variant(Case(case.op, (*case.specs, Spec("bool", (2, 1, 1, None)))), "sm_90a").kernels:
        binary = compiler.compile_variant(kernel)
        assert (kernel.name, binary.spilled_bytes, binary.notes) == (kernel.name, 0, [])


def compiled_with(file, right, wrong, case=None):
    assert right in compiler.sources()[file]
    edited = compiler.sources() | {file: compiler.sources()[file].replace(right, wrong)}
    return compiler.run_nvrtc(first_variant(case or attention(dim=128), "sm_90a"), edited)


def hopper_variants(cases):
    found = (variant for case in cases for variant in catalogue.every_variant((case.op, case.specs), "sm_90a"))
    return [variant for variant in dict.fromkeys(found) if re.search("tma|wgmma", variant.file)]


USUAL = [attention(heads=24, dim=dim, precision=each) for dim in (64, 128) for each in ("bf16", "fp8")]
KEY_MASK = ("bool", (1, 1, 1, 47))
MASKED = [attention(heads=24, dim=128, mask=KEY_MASK, precision=each, deterministic=1) for each in ("bf16", "fp8")]
OTHERS = [
    attention(heads=24, dim=128, deterministic=1, **more)
    for more in ({}, {"partial": 1}, {"mask": ("bf16", (1, 1, 33, 47))}, {"mask": ("bf16", KEY_MASK[1])})
]


def test_a_spill_and_a_serialised_wgmma_would_be_seen():
    assert compiled_with("hopper.cuh", '"n"(kConsumerRegisters)', '"n"(168)').spilled_bytes > 0
    assert compiled_with("wgmma.cuh", '"wgmma.fence.sync.aligned;"', '""').notes


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_120"])
def test_a_key_mask_keeps_the_largest_tile_without_spills(arch):
    plain, masked = (first_variant(attention(heads=24, dim=128, mask=mask), arch) for mask in (None, KEY_MASK))
    assert (masked.name, compiler.compile_variant(masked).spilled_bytes) == (f"{plain.name}_boolkeymask", 0)


NEWER = [attention(heads=24, dim=128, precision="int8")]
NEWER += [sparse(NEWER[0]), sparse(USUAL[2])]
BACKWARD = [Case(*backward_node(case)) for case in (USUAL[0], USUAL[2], MASKED[0], OTHERS[3])]
PAIRS = [Case(*node) for node in NormRopeAttention.flux_nodes()]
PAIRS += [  # with Qwen-Image's mask, and with that of a Chroma bundle from release 0.1.0
    Case(case.op, (*case.specs, Spec(*mask)))
    for case in PAIRS
    for mask in (("bool", (None, 1, 1, None)), ("bf16", (None, 1, None, None)))
    if len(case.specs) == 8 or mask[0] == "bf16"
]


@pytest.mark.parametrize(
    "variant",
    hopper_variants([*USUAL, attention("fp16", heads=24, dim=128), *MASKED, *OTHERS, *PAIRS, *BACKWARD, *NEWER]),
    ids=lambda variant: variant.name,
)
def test_ptxas_leaves_the_registers_of_wgmma_alone(variant):
    binary = compiler.compile_variant(variant)
    listing = sass.disassemble(binary.cubin)
    assert "GMMA" in listing
    assert (sass.touched_in_flight(listing), sass.overwritten_operands(listing), binary.notes) == ([], [], [])
    assert binary.spilled_bytes == 0 or (variant.file, "mask" in variant.name) == ("attention_wgmma_8bit.cu", True)
    if asked := dict(re.findall(r"setmaxnreg\.(inc|dec)\S* (\d+)", binary.ptx)):  # Asking for more would hang.
        assert int(asked["dec"]) + 2 * int(asked["inc"]) == 3 * binary.registers


@pytest.mark.parametrize(("plain", "masked"), list(zip(USUAL[2:], MASKED, strict=True)), ids=["bf16", "fp8"])
def test_the_persistent_main_loop_is_shorter_with_a_key_mask_or_as_a_pair_too(plain, masked):
    newer, older = plan(plain.op, plain.specs, Target.of("sm_90a"))[:2]
    pairs = [case for case in PAIRS[:4] if case.op.precision == plain.op.precision]
    variants = [newer, *(first_variant(case, "sm_90a") for case in (masked, *pairs))]
    assert (len(variants), older.persistent) == (4, False)
    assert 0 < max(map(main_loop.our_rate, variants)) < main_loop.our_rate(older)


def test_the_scans_see_a_missing_wait_and_ptxas_giving_q_away():
    listing = sass.disassemble(compiler.compile_variant(first_variant(USUAL[2], "sm_90a")).cubin)
    assert any("F2FP" in each for each in sass.touched_in_flight(listing.replace("gsb0, 0x0", "gsb0, 0x1")))
    unguarded = compiled_with("attention_tma_8bit.cu", "keep_through_loop(queries.a, block.keys);", "", USUAL[3])
    assert sass.overwritten_operands(sass.disassemble(unguarded.cubin)), "this NVRTC may no longer need the guard"


@pytest.mark.parametrize(
    ("file", "start", "end", "expected"),
    [
        ("attention_tma.cu", "DEPBAR.LE gsb0, 0x1", "DEPBAR.LE gsb0, 0x0", [range(32, 48)]),  # V goes halfway.
        ("attention_tma_8bit.cu", "BAR.SYNC", "BAR.ARV", [range(64, 72)]),
        ("attention_wgmma.cu", "DEPBAR.LE gsb0, 0x1", "DEPBAR.LE gsb0, 0x0", [range(64, 72)] * 2),  # Both loops.
        ("attention_wgmma_8bit.cu", "BAR.SYNC", "BAR.ARV", [range(64, 72)] * 2),
    ],
)
def test_ptxas_leaves_the_hopper_softmax_where_it_overlaps_a_product(file, start, end, expected):
    variant = next(each for each in hopper_variants(USUAL[2:]) if each.file == file)
    spans = re.findall(
        f"(?s){start}((?:(?!{start}).)*?){end}", sass.disassemble(compiler.compile_variant(variant).cubin)
    )
    counts = [span.count("MUFU.EX2") for span in spans if "MUFU.EX2" in span]
    assert all(count in allowed for count, allowed in zip(counts, expected, strict=True)), counts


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
