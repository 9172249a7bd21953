"""The plan for a GPU's memory: its arithmetic against TensorRT-RTX and diffusers, and its answers for FLUX.1-dev."""

import re
import weakref

import diffusers
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks import activation_memory
from tests.exporter.models import without_weights
from trt_attn import TrtAttnError
from trt_attn.backends import gpu_needs, gpu_plan, memory
from trt_attn.backends.profile import dimension_bounds
from trt_attn.families import family_for
from trt_attn.formats.gpu_needs import GpuNeeds, PipelineNeeds

pytestmark = pytest.mark.slow


GB = 10**9
FLUX_VAE = {"block_out_channels": [128, 256, 512, 512], "layers_per_block": 2, "latent_channels": 16}
FLUX_VAE |= {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
BUNDLE_BYTES = {"bf16": 23_810_000_000, "fp8": 11_990_000_000, "nvfp4": 8_450_000_000}  # from docs/measurements.md


@pytest.fixture(scope="module")
def flux():
    """Gives the needs of FLUX.1-dev with T5-XXL, CLIP and its VAE, on Triton's Python backend."""
    family = family_for({"_class_name": "FluxTransformer2DModel", "num_layers": 0, "num_single_layers": 1})
    writer = without_weights(family)
    graph, stages = writer.graph, writer.stages
    per_token = {name: gpu_needs.activation_bytes_per_token(graph, stages, [name]) for name in BUNDLE_BYTES}
    per_pixel = 2 * gpu_needs.decoder_elements_per_pixel(FLUX_VAE)

    def needs(format, size="1024", batch="1", **changes):
        ranges = {name: (low, high) for name, (low, _, high) in dimension_bounds(16, size, batch, "1..512").items()}
        pipeline = PipelineNeeds(
            text_encoders=2 * (4_762_000_000 + 123_000_000),
            largest_layer=2 * 32128 * 4096,
            vae=2 * 84_000_000,
            per_pixel=per_pixel,
            most_pixels=256 * ranges["image_tokens"][1],
        )
        weights = BUNDLE_BYTES[format]
        known = {"weights": weights, "per_token": per_token[format], "quantized_per_token": per_token}
        known |= {"ranges": ranges, "patch": 16, "pipeline": pipeline}
        known |= {"quantized_weights": {name: size for name, size in BUNDLE_BYTES.items() if size < weights}}
        known |= {"ranges_set_by": "deploy", "streaming": "off", "processes_per_instance": 2}
        return GpuNeeds(**known | changes)

    return needs


@pytest.mark.parametrize(
    ("format", "gigabytes", "on_host"),
    [("bf16", 80, False), ("bf16", 32, True), ("fp8", 24, True), ("nvfp4", 16, True)],
)
def test_flux_at_1024_fits_the_cards_that_people_own(flux, format, gigabytes, on_host):
    found = gpu_plan.plan(flux(format), gigabytes * GB, "It")
    assert (found.text_encoders_on_host, found.weight_budget) == (on_host, None)
    assert BUNDLE_BYTES[format] + 4 * GB < found.total <= gigabytes * GB


@pytest.mark.parametrize(
    ("format", "options", "gigabytes", "remedy"),
    [
        ("bf16", {}, 24, r"export with --quantize fp8; or after build with --weight-streaming \(which is slower\)"),
        ("fp8", {}, 16, "export with --quantize nvfp4; or after"),
        ("fp8", {"instances": 3}, 48, "deploy with --instances 2;"),
        ("fp8", {"size": "512..2048", "batch": "1..4"}, 24, "deploy with --size 512x512..1280x1280;"),
        ("bf16", {"size": "512..2048", "batch": "1..4"}, 24, "export with --quantize fp8 and deploy with --size 512x"),
    ],
)
def test_the_error_has_the_numbers_and_the_smallest_change(flux, format, options, gigabytes, remedy):
    with pytest.raises(TrtAttnError, match=f"It would fit after {remedy}") as caught:
        gpu_plan.plan(flux(format, **options), gigabytes * GB, "It")
    assert re.match(rf"It needs about .* GB for weights, .* GB for the VAE.* has {gigabytes}.0 GB", str(caught.value))


def test_nvfp4_is_not_offered_where_its_activations_take_what_its_weights_save(flux):
    large = {"size": "2048", "batch": "8", "ranges_set_by": None, "streaming": "unsupported"}
    with pytest.raises(TrtAttnError, match="Use a GPU with more memory"):
        gpu_plan.plan(needs := flux("fp8", **large), gpu_plan.least(needs).total - 1, "It")


def test_a_gpu_that_nothing_fits_gets_no_false_hope(flux):
    with pytest.raises(TrtAttnError, match="Use a GPU with more memory"):
        gpu_plan.plan(flux("nvfp4"), 4 * GB, "It")


@given(st.sampled_from(list(BUNDLE_BYTES)), st.integers(8, 90), st.integers(1, 3), st.integers(1, 4), st.booleans())
def test_a_plan_fits_and_so_does_any_remedy(flux, format, gigabytes, instances, batch, streams):
    options = {"size": "512x512..2048x2048", "batch": f"1..{batch}", "instances": instances}
    options["streaming"] = "on" if streams else "off"
    try:
        assert gpu_plan.plan(flux(format, **options), gigabytes * GB, "It").total <= gigabytes * GB
    except TrtAttnError as error:
        for remedy in str(error).rstrip(".").partition("fit after ")[2].split("; or ") if "after" in str(error) else ():
            changes = dict(re.findall(r"--(instances|size|batch|quantize) (\S+)", remedy))
            changes |= {"streaming": "on"} if "--weight-streaming" in remedy else {}
            changed = flux(changes.pop("quantize", format), **options | changes)
            assert gpu_plan.plan(changed, gigabytes * GB, "It").total <= gigabytes * GB


def test_streamed_weights_get_what_the_rest_leaves_for_each_instance(flux):
    one, two = (gpu_plan.plan(flux("bf16", streaming="on", instances=count), 24 * GB, "It") for count in (1, 2))
    assert 2**32 < one.weight_budget < 19 * GB and two.weight_budget < one.weight_budget / 2
    assert one.text_encoders_on_host and 23.9 * GB < one.total <= 24 * GB


@pytest.mark.parametrize("model", ["flux1", "qwen"])
def test_activations_are_planned_at_no_less_than_tensorrt_rtx_reports(model):
    """The heaviest and the lightest family, at a sixth of their width."""
    config = activation_memory.MODELS[model] | {"num_attention_heads": 4}
    _, reported, planned = activation_memory.measure(config, {"size": "512..1024", "batch": "1..2"})
    assert reported <= planned <= 2 * reported


class PeakBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
            if id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.mark.parametrize(
    ("kind", "config", "latents"),
    [("AutoencoderKL", FLUX_VAE, (1, 16, 128, 128)), ("AutoencoderKLQwenImage", {}, (1, 16, 1, 128, 128))],
)
def test_the_vae_is_planned_at_no_less_than_diffusers_holds(kind, config, latents):
    with torch.device("meta"):
        vae = getattr(diffusers, kind)(**config).bfloat16()
    with torch.no_grad(), PeakBytes() as bytes_held:
        vae.decode(torch.empty(latents, dtype=torch.bfloat16, device="meta"))
    planned = 2 * 1024**2 * gpu_needs.decoder_elements_per_pixel(vae.config)
    assert bytes_held.peak <= planned <= 1.25 * bytes_held.peak


@pytest.mark.parametrize("text", ["24", "24GB", "", "nan", "inf", "-1e9"])
def test_a_stated_size_that_is_not_in_bytes_is_refused(monkeypatch, text):
    monkeypatch.setenv(memory.GPU_BYTES_VARIABLE, text)
    with pytest.raises(TrtAttnError, match="use a number of bytes, like 24e9"):
        memory.available_on_gpu(0)


@pytest.mark.gpu
def test_on_a_gpu_the_driver_and_pytorch_agree():
    free, total = torch.cuda.mem_get_info(0)
    assert memory.on_gpu(0) == (pytest.approx(free, rel=0.05), total)


def test_a_modulation_for_each_token_is_planned_for(exported):
    """TensorRT-RTX reports 33.7 hidden states for TI2V-5B. The second bundle is fp32, and half as wide."""
    plain, by_token = (exported(case) for case in ("wan", "wan from an image"))
    planned = [gpu_needs.activation_bytes_per_token(b.shared_model.graph, b.manifest.stages) for b in (plain, by_token)]
    assert planned == [20 * 512, 38 * 512]
