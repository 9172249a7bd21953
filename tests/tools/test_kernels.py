import json

import pytest

import trt_attn
from tests.cases import attention
from trt_attn import TrtAttnError
from trt_attn.ops import FlashAttention
from trt_attn.ops.nodes import single_node_model
from trt_attn.plugins.cuda import device
from trt_attn.plugins.ort import cuda_kernels
from trt_attn.tools import doctor


def test_lists_and_dumps_every_variant(tmp_path):
    kernels = json.loads(trt_attn.kernels(arch="sm_90", dump=tmp_path).to_json())["kernels"]
    assert {path.name for path in (tmp_path / "sm_90a").iterdir()} == {
        f"{kernel['name']}.{suffix}" for kernel in kernels for suffix in ("ptx", "cubin")
    }
    assert all(kernel["blocks_per_sm"] >= 1 and kernel["shared_bytes"] <= kernel["shared_limit"] for kernel in kernels)
    by_name = {kernel["name"]: kernel for kernel in kernels}
    assert all(any(part in name for name in by_name) for part in ("norm_rope_attention_tma_fp8", "wgmma_sliced"))
    hopper, ampere = (
        by_name[f"attention_{x}_bf16_h24kv24d128_128x{y}"] for x, y in (("wgmma", "128x2"), ("mma", "64"))
    )
    assert (hopper["blocks_per_sm"], hopper["occupancy"], ampere["blocks_per_sm"]) == (1, 12 / 64, 2)


def test_a_bundle_keeps_the_kernels_of_its_distinct_nodes(bundle):
    assert all("h2kv2d128" in kernel.name for kernel in trt_attn.kernels(arch=["sm_80"], bundle=bundle).kernels)
    files = sorted((bundle / "kernels" / "sm_80").glob("*.launch"))
    assert [path.name.split("-")[0] for path in files] == ["FlashAttention", "FusedQKNormRope", "FusedQKNormRope"]
    cubins = [line.split()[1] for path in files for line in path.read_text().splitlines() if line.startswith("kernel ")]
    assert all((bundle / "kernels" / "sm_80" / name).read_bytes()[:4] == b"\x7fELF" for name in cubins)


def test_storing_again_replaces_a_file_whose_sample_differed_and_no_other(tmp_path, monkeypatch):
    """Release 0.1.0's sample of a key mask had a row for each query."""

    def store(mask):
        case = attention(mask=mask)
        cuda_kernels.store(single_node_model(case.op, case.specs).graph, tmp_path, "sm_80")
        return set(tmp_path.glob("sm_80/*.launch"))

    monkeypatch.setattr(cuda_kernels, "plan", lambda *_: [])  # Nothing is compiled.
    unmasked = store(None)
    with monkeypatch.context() as earlier:
        earlier.setattr(FlashAttention, "sample_mask_shape", staticmethod(lambda mask, *sizes: (2, *sizes)))
        before = store(("bool", (1, 1, 1, 47)))
    after = store(("bool", (1, 1, 1, 47)))
    assert (len(after), before & after) == (2, unmasked)


@pytest.mark.parametrize(("arch", "message"), [("hopper", "Unknown architecture"), ("sm_99", "sm_99")])
def test_a_bad_architecture_is_refused(arch, message):
    with pytest.raises(TrtAttnError, match=message):
        trt_attn.kernels(arch=arch)


def test_doctor_without_a_gpu(monkeypatch):
    monkeypatch.setattr(device, "gpus", tuple)
    report = trt_attn.doctor()
    statuses = {finding.name: finding.status for finding in report.findings}
    assert report.passed
    assert [statuses[name] for name in ("ort-cpu", "PyTorch, CPU", "ort-cuda", "tensorrt")] == ["ok"] * 2 + [
        "unavailable"
    ] * 2
    assert report.versions["onnxruntime"]


def test_doctor_fails_on_a_wrong_answer_or_a_broken_driver(monkeypatch):
    def broken():
        raise TrtAttnError("The CUDA driver failed")

    monkeypatch.setattr(device, "gpus", broken)
    monkeypatch.setattr(doctor, "_in_ort", lambda on_cuda, qkv: qkv[:1])
    report = trt_attn.doctor()
    assert not report.passed
    assert [finding.name for finding in report.findings if finding.status == "failed"] == ["GPU", "ort-cpu"]
