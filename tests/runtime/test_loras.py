"""LoRAs that are swapped at run time, against the same calls on diffusers' own transformer."""

import shutil

import pytest
import torch
from diffusers import FirstBlockCacheConfig
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model_state_dict
from safetensors.torch import save_file

import trt_attn
from tests.exporter.models import original_tensors, seeded
from tests.exporter.test_lora import PIPELINES, TO_Q, linear_layers, lora_for, pipeline_around
from tests.runtime.stand_ins import Cuda, pretend_tensorrt
from trt_attn import TrtAttnError
from trt_attn.formats import engines
from trt_attn.formats.bundle import Bundle
from trt_attn.ops.accuracy import relative_error
from trt_attn.sizes import Size
from trt_attn.tools.bench import step

ONE_EACH = {"num_layers": 1, "num_single_layers": 1}


def original(family="flux1"):
    return seeded(family, torch.float32, **{"num_layers": 1} if family in ("qwen", "wan") else ONE_EACH)


def exported_with_rank(model, folder, **options):
    model.save_pretrained(folder / "checkpoint")
    return trt_attn.export(folder / "checkpoint", folder / "bundle", max_lora_rank=12, **options)


def arguments_for(bundle):
    return Bundle.open(bundle).manifest.family().example_inputs(Size(64, 48), 2, 7, torch.Generator().manual_seed(0))


def run(pipe, arguments, **more):
    with torch.no_grad():
        return pipe.transformer(**arguments, **more).sample


def lora(rank, seed, *words, model=None, **options):
    layers = linear_layers((model or original()).state_dict(), *words or ".")
    return {key: x / 2 for key, x in lora_for(layers, "transformer.", rank=rank, seed=seed, **options).items()}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return exported_with_rank(original(), tmp_path_factory.mktemp("lora"))


@pytest.fixture(scope="module")
def model(bundle):
    return trt_attn.load(bundle, backend="ort-cpu")


@pytest.fixture(scope="module")
def arguments(bundle):
    return arguments_for(bundle)


@pytest.fixture
def pipe(model):
    (pipe := pipeline_around(model, "Flux")).unload_lora_weights()
    model.disable_cache()
    return pipe


FILES = {"a": (4, 0), "b": (5, 1, "attn"), "c": (3, 2, "to_k", "norm", "proj_mlp")}
NAMES, SCALES = st.sampled_from(sorted(FILES)), st.sampled_from([0, -0.5, 0.3, 1, 1.5])
CALLS = st.one_of(
    st.tuples(st.just("set_adapters"), st.dictionaries(NAMES, SCALES, min_size=1)),
    st.tuples(st.sampled_from(["load", "load", "delete_adapters"]), NAMES),
    st.tuples(st.sampled_from(["disable_lora", "enable_lora", "unload_lora_weights"]), st.none()),
)


@settings(max_examples=12)
@given(st.lists(st.tuples(CALLS, SCALES.filter(bool)), min_size=3, max_size=7))
def test_any_calls_give_what_diffusers_gives(model, arguments, calls):
    pipes = pipeline_around(model, "Flux"), pipeline_around(original(), "Flux")
    pipes[0].unload_lora_weights()
    for (method, given_), scale in [(("load", "a"), 1), (("load", "b"), 0.3), *calls]:
        loaded = pipes[1].get_list_adapters().get("transformer", [])
        named = [given_] if isinstance(given_, str) else list(given_ or ())
        if ({*named} <= {*loaded}) == (method == "load") or not (loaded or method == "load"):
            continue
        for pipe in pipes:
            if method == "load":
                pipe.enable_lora() if loaded else None  # PEFT would switch it on in only the layers that are new.
                pipe.load_lora_weights(lora(*FILES[given_]), adapter_name=given_)
            else:
                getattr(pipe, method)(
                    *[named, [*given_.values()]] if method == "set_adapters" else [named] * bool(named)
                )
        ours, theirs = (run(pipe, arguments, joint_attention_kwargs={"scale": scale}) for pipe in pipes)
        assert relative_error(ours, theirs) < 2e-5
        assert pipes[0].get_list_adapters().get("transformer", []) == pipes[1].get_list_adapters().get(
            "transformer", []
        )


def test_a_then_b_then_a_gives_as_bits_and_unloading_the_bases(pipe, arguments):
    base, results = run(pipe, arguments), []
    pipe.load_lora_weights(lora(12, 0), adapter_name="a")
    pipe.load_lora_weights(lora(7, 1, "attn"))
    for name in ("a", "default_1", "a"):
        pipe.set_adapters(name, 0.8)
        results.append(run(pipe, arguments))
    assert pipe.get_active_adapters() == ["a"]
    assert torch.equal(results[0], results[2])
    assert min(relative_error(results[0], each) for each in (base, results[1])) > 0.01
    pipe.load_lora_weights(lora(7, 1, "attn"), adapter_name="a", hotswap=True)
    pipe.set_adapters("a", 0.8)
    assert torch.equal(run(pipe, arguments), results[1])
    pipe.unload_lora_weights()
    assert torch.equal(run(pipe, arguments), base)


def pefts_file(folder):
    config = LoraConfig(
        r=4, lora_alpha=9, use_rslora=True, lora_bias=True, alpha_pattern={"to_v": 2}, target_modules=["to_q", "to_v"]
    )
    (trained := original()).add_adapter(config)
    tensors = {key: torch.randn_like(x) / 8 for key, x in get_peft_model_state_dict(trained).items()}
    pipeline_around(trained, "Flux").save_lora_weights(
        folder, tensors, transformer_lora_adapter_metadata=config.to_dict()
    )
    return folder


@pytest.mark.parametrize(
    "make",
    [
        pefts_file,
        lambda _: lora(4, 0, "attn", alpha=6.0),
        lambda _: lora_for(linear_layers(original_tensors(original()), "double"), "lora_unet_", True, alpha=2.0),
        lambda _: lora(4, 0, "to_q") | lora_for({"x_embedder": (256, 16)}, "transformer."),
    ],
    ids=["metadata and biases", "alphas", "kohya", "narrower input"],
)
def test_each_way_of_stating_a_lora(pipe, arguments, tmp_path, make):
    base, source, theirs = run(pipe, arguments), make(tmp_path), pipeline_around(original(), "Flux")
    for each in (pipe, theirs):
        each.load_lora_weights(source, weight_name="pytorch_lora_weights.safetensors")
    assert relative_error(run(pipe, arguments), expected := run(theirs, arguments)) < 2e-5
    assert relative_error(base, expected) > 1e-3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda pipe: pipe.load_lora_weights(lora(13, 0, "to_v")), "rank 13 in .*to_v.* --max-lora-rank 13"),
        (lambda pipe: pipe.set_adapters(["a", "b"]), "'a' with 'b' would need rank 16 .* --max-lora-rank 16"),
        (lambda pipe: pipe.set_adapters("b", float("nan")), "scale is nan"),
        (lambda pipe: pipe.set_adapters("b", 1e40), "would overflow fp32"),
        (lambda pipe: pipe.set_adapters("b", {"transformer": {"to_q": 1}}), "one finite number"),
        (lambda pipe: pipe.load_lora_weights(lora(4, 0), adapter_name="a"), "'a' is loaded already"),
        (
            lambda pipe: pipe.load_lora_weights(lora(4, 0) | {f"{TO_Q}.lora_magnitude_vector": torch.ones(256)}),
            "not a plain low-rank change.*--lora FILE",
        ),
        (
            lambda pipe: pipe.load_lora_weights(lora(4, 0) | {TO_Q.replace("to_q", "norm_q.weight"): torch.ones(128)}),
            "replaces norms.*--lora FILE",
        ),
        (lambda pipe: pipe.load_lora_weights(lora_for({"x_embedder": (256, 128)}, "transformer.")), "widens.*--lora"),
        (
            lambda pipe: pipe.load_lora_weights(
                lora(4, 0) | {f"{TO_Q}.lora_A.weight": torch.full((4, 256), torch.nan)}
            ),
            "NaN",
        ),
        (lambda pipe: pipe.load_lora_weights(lora_for({"a.b": (8, 8)}, "unet.")), "found nothing for the transformer"),
        (lambda pipe: pipe.load_lora_weights(lora(4, 0) | {f"{TO_Q}.dora_scale": torch.ones(256)}), "a DoRA.*--lora"),
        (lambda pipe: pipe.transformer.set_adapters("c"), "No adapter 'c' is loaded"),
        (lambda pipe: pipe.fuse_lora(), "Merge LoRAs as you export"),
    ],
)
def test_what_does_not_fit_is_refused_and_changes_nothing(pipe, arguments, call, message):
    for name, seed in (("b", 1), ("a", 0)):
        pipe.load_lora_weights(lora(8, seed, "attn"), adapter_name=name)
    before = run(pipe, arguments)
    with pytest.raises(TrtAttnError, match=message):
        call(pipe)
    assert (pipe.get_list_adapters(), pipe.get_active_adapters()) == ({"transformer": ["b", "a"]}, ["a"])
    assert torch.equal(run(pipe, arguments), before)


def test_what_diffusers_does_not_read_in_a_file_is_refused_or_reported(pipe, tmp_path, caplog):
    tensors, file = lora(4, 0, "to_q"), tmp_path / "lora.safetensors"
    save_file(tensors | {f"{TO_Q}.dora_scale": torch.ones(256)}, file)
    with pytest.raises(TrtAttnError, match="a DoRA"):
        pipe.load_lora_weights(tmp_path, weight_name=file.name)
    save_file(tensors, file, {"init_lora_weights": "pissa"})
    with pytest.raises(TrtAttnError, match="changed base weights"):
        pipe.load_lora_weights(file)
    save_file(tensors | lora_for({"proj_out": (64, 256)}, ""), file, {"lora_alpha": "1"})
    pipe.load_lora_weights(file)
    assert "does not read the alpha of 1 in the header" in caplog.text
    assert "leave out 2 tensors of this LoRA, such as proj_out" in caplog.text
    extracted = lora_for({"double_blocks.0.img_attn.proj": (256, 256)}, "diffusion_model.")
    extracted = {key.replace("_A", "_down").replace("_B", "_up"): x for key, x in extracted.items()}
    pipe.load_lora_weights(extracted | {"diffusion_model.double_blocks.0.img_attn.norm.key_norm.diff": torch.ones(128)})
    assert "leave out 1 tensors of this LoRA, such as diffusion_model" in caplog.text


def test_an_adapter_that_only_another_of_the_pipelines_models_has(pipe, arguments):
    """As for a text encoder's own LoRA, and for each of Wan 2.2's two transformers."""
    pipe.load_lora_weights(lora(4, 0), adapter_name="a")
    pipe.set_adapters("a", 0.5)
    expected = run(pipe, arguments)
    pipe.text_encoder = original()
    pipe.text_encoder.load_lora_adapter(lora(4, 1, "to_q"), adapter_name="other")
    pipe.set_adapters(["other", "a"], [0.9, 0.5])
    pipe.set_lora_device(["a"], "cpu")
    pipe.unfuse_lora()
    pipe.delete_adapters("other")
    assert pipe.transformer.active_adapters() == ["a"]
    assert torch.equal(run(pipe, arguments), expected)


def test_a_swap_clears_the_step_cache_and_outlasts_the_split(bundle, arguments):
    pipe = pipeline_around(trt_attn.load(bundle, backend="ort-cpu"), "Flux")
    base = run(pipe, arguments)
    pipe.load_lora_weights(lora(4, 0))
    expected = run(pipe, arguments)
    pipe.transformer.enable_cache(FirstBlockCacheConfig(float("inf")))
    assert torch.equal(run(pipe, arguments), expected)
    run(pipe, arguments)
    pipe.unload_lora_weights()
    assert torch.equal(run(pipe, arguments), base)
    assert (pipe.transformer.step_cache.skipped, pipe.transformer.step_cache.calls) == (1, 3)


def test_on_tensorrt_a_swap_keeps_the_cuda_graph(monkeypatch, bundle, pipe, arguments, tmp_path):
    pretend_tensorrt(monkeypatch, cuda := Cuda(monkeypatch), folder := shutil.copytree(bundle, tmp_path / "bundle"))
    cuda.current = cuda.stream(7)
    trt_attn.build(folder, size="64x48", batch=2, attention="plugin", launcher="aot")
    on_gpu = pipeline_around(trt_attn.load(folder, backend="tensorrt", cuda_graph=True), "Flux")
    graphs = []
    for seed in range(4):
        assert torch.equal(run(on_gpu, arguments), run(pipe, arguments))
        graphs.append(on_gpu.transformer._step.runner._graph)
        for each in (on_gpu, pipe):
            each.load_lora_weights(lora(2 + seed, seed))
    assert (cuda.log.count("run on 7"), cuda.log.count("replay")) == (1, 3)
    assert graphs[1] is graphs[3] is not None


def test_bench_times_a_swap(bundle):
    report = step.run(Bundle.open(bundle), "32x32", "cpu", quick=True)
    assert {row.name: row.swap_seconds is not None for row in report.rows} == {
        "diffusers eager": False,
        "ort-cpu": True,
    }


def test_compare_checks_the_base_model(bundle):
    report = trt_attn.compare(bundle, size=32)
    assert report.passed and report.complete


@pytest.mark.parametrize("family", ["flux2", "chroma", "qwen", "wan"])
def test_each_other_family(tmp_path, family):
    bundle = exported_with_rank(model := original(family), tmp_path)
    pipes = [pipeline_around(each, PIPELINES[family]) for each in (trt_attn.load(bundle, backend="ort-cpu"), model)]
    base, tensors = run(pipes[0], arguments := arguments_for(bundle)), lora(4, 0, model=model)
    for pipe in pipes:
        pipe.load_lora_weights(tensors)
    keyword = {"attention_kwargs" if family in ("qwen", "wan") else "joint_attention_kwargs": {"scale": 0.6}}
    ours, theirs = (run(pipe, arguments, **keyword) for pipe in pipes)
    assert relative_error(ours, theirs) < 1e-4 < relative_error(base, theirs) / 100


def test_over_quantised_weights_the_gemms_keep_their_types(tmp_path, monkeypatch):
    """The LoRA's effect is far larger than the quantising's, and must come through whole."""
    rules = ["fp8", "single_*=nvfp4"]
    bundle = exported_with_rank(model := original().bfloat16(), tmp_path, quantize=rules)
    arguments = {name: x.bfloat16() for name, x in arguments_for(bundle).items()}
    pipes = [pipeline_around(each, "Flux") for each in (trt_attn.load(bundle, backend="ort-cpu"), model)]
    floor, tensors = relative_error(*(base := [run(pipe, arguments) for pipe in pipes])), lora(12, 0, "blocks")
    for pipe in pipes:
        pipe.load_lora_weights(tensors)
    ours, theirs = (run(pipe, arguments) for pipe in pipes)
    assert relative_error(ours, theirs) < 2 * floor < relative_error(base[1], theirs) / 2
    monkeypatch.setattr("trt_attn.plugins.cuda.device.gpus", tuple)
    engine = trt_attn.build(bundle, size="32..64", batch=1, arch="sm_120")  # It fails if a GEMM falls back to bf16.
    assert engine in engines.stored(Bundle.open(bundle))


@pytest.mark.parametrize("rank", [0, -1, 1.5, "8", True, 5000])
def test_a_bad_rank_is_refused(shared_checkpoint, tmp_path, rank):
    with pytest.raises(TrtAttnError, match="--max-lora-rank is"):
        trt_attn.export(shared_checkpoint, tmp_path / "out", max_lora_rank=rank)
