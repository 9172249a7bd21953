"""LoRAs that are swapped at run time, against the same calls on diffusers' own transformer."""

import copy
import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from diffusers import FirstBlockCacheConfig
from diffusers.models.model_loading_utils import load_state_dict
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model_state_dict
from safetensors.torch import save_file

import trt_attn
from tests.exporter.models import original_tensors, seeded
from tests.exporter.test_hub import hub  # noqa: F401
from tests.exporter.test_lora import PIPELINES, TO_Q, linear_layers, lora_for, pipeline_around
from tests.runtime.stand_ins import Cuda, pretend_tensorrt
from trt_attn import TrtAttnError
from trt_attn.backends.tensorrt import builder
from trt_attn.deployment.copies import Copies
from trt_attn.deployment.loras import Loras
from trt_attn.exporter.checkpoint import Checkpoint
from trt_attn.families import family_for
from trt_attn.formats import engines
from trt_attn.formats.bundle import Bundle
from trt_attn.lora.adapter import Adapter
from trt_attn.lora.factors import Factors
from trt_attn.lora.file import LoraFile
from trt_attn.lora.targets import TransformerTarget
from trt_attn.ops.accuracy import relative_error
from trt_attn.serving.loras import DeployedLoras
from trt_attn.sizes import Size
from trt_attn.tools.bench import step

pytestmark = pytest.mark.slow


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


# A layer's original name, its name in diffusers once Q, K and V are fused, and the layers that it holds.
DOUBLE, SINGLE = "transformer_blocks.0", "single_transformer_blocks.0"
LAYERS = [
    ("double_blocks.0.img_attn.qkv", f"{DOUBLE}.attn.to_qkv", [f"{DOUBLE}.attn.to_{x}" for x in "qkv"]),
    ("double_blocks.0.txt_attn.qkv", f"{DOUBLE}.attn.to_added_qkv", [f"{DOUBLE}.attn.add_{x}_proj" for x in "qkv"]),
    ("single_blocks.0.linear1", None, [*(f"{SINGLE}.attn.to_{x}" for x in "qkv"), f"{SINGLE}.proj_mlp"]),
    *(
        (old, new, [new])
        for old, new in {
            "img_in": "x_embedder",
            "double_blocks.0.img_mlp.2": f"{DOUBLE}.ff.net.2",
            "single_blocks.0.linear2": f"{SINGLE}.proj_out",
            "final_layer.adaLN_modulation.1": "norm_out.linear",
            "final_layer.linear": "proj_out",
        }.items()
    ),
]
# The prefix, whether layers have their original names, what joins a name's parts, and the two factors' names.
NAMINGS = {
    "diffusers": ("transformer.", False, ".", "lora_A", "lora_B"),
    "peft": ("base_model.model.", False, ".", "lora_A.default", "lora_B.default"),
    "onetrainer": ("lora_transformer_", False, "_", "lora_down", "lora_up"),
    "kohya": ("lora_unet_", True, "_", "lora_down", "lora_up"),
    "ai-toolkit": ("diffusion_model.", True, ".", "lora_A", "lora_B"),
    "comfyui": ("diffusion_model.", True, ".", "lora_down", "lora_up"),
}


def write_lora(folder, naming, layers, alpha, alpha_in, use_rslora, has_biases):
    """Returns the file, and the model with `alpha / rank * up @ down` and the biases added by hand."""
    prefix, is_original, joint, down_name, up_name = NAMINGS[naming]
    model, tensors, generator = original(), {}, torch.Generator().manual_seed(0)
    use_rslora = use_rslora and alpha_in not in ("nowhere", "tensors")
    for (old, new, parts), rank in layers:
        is_old = is_original or new is None
        key, linears = prefix + (old if is_old else new).replace(".", joint), [*map(model.get_submodule, parts)]
        heights = [linear.out_features for linear in linears]
        down, up, bias = (
            torch.randn(shape, generator=generator) / 8
            for shape in ((rank, linears[0].in_features), (sum(heights), rank), (sum(heights),))
        )
        tensors |= {f"{key}.{down_name}.weight": down, f"{key}.{up_name}.weight": up}
        tensors |= {f"{key}.alpha": torch.tensor(alpha)} if alpha_in == "tensors" else {}
        tensors |= {f"{key}.diff_b": bias} if has_biases else {}
        strength = 1 if alpha_in == "nowhere" else alpha / (rank**0.5 if use_rslora else rank)
        for part, change in (("weight", strength * up @ down), ("bias", bias * has_biases)):
            # The original final modulation gives shift and then scale, and diffusers' the other way round.
            change = change.roll(len(change) // 2, 0) if is_old and "adaLN" in old else change
            for linear, rows in zip(linears, change.split(heights), strict=True):
                getattr(linear, part).add_(rows)
    stated = {"lora_alpha": alpha, "use_rslora": use_rslora}
    header = {
        "header": {key: str(value) for key, value in stated.items()},
        "metadata": {"lora_adapter_metadata": json.dumps({f"transformer.{key}": x for key, x in stated.items()})},
    }.get(alpha_in)
    save_file(tensors, file := folder / f"{'adapter_model' if alpha_in == 'config' else 'style'}.safetensors", header)
    if alpha_in == "config":
        (folder / "adapter_config.json").write_text(json.dumps(stated))
    return file, model


@settings(max_examples=20)
@given(
    st.sampled_from(sorted(NAMINGS)),
    st.lists(st.tuples(st.sampled_from(LAYERS), st.integers(1, 12)), min_size=1, unique_by=lambda pair: pair[0][0]),
    st.sampled_from([1.0, 2.5, 6.0]),
    st.sampled_from(["tensors", "header", "metadata", "config", "nowhere"]),
    st.booleans(),
    st.booleans(),
    st.sampled_from(["file", "folder", "state dict"]),
)
def test_merging_loading_and_deploying_all_give_the_files_arithmetic(
    bundle, model, arguments, tmp_path_factory, naming, layers, alpha, alpha_in, use_rslora, has_biases, form
):
    folder = tmp_path_factory.mktemp("three ways")
    file, by_hand = write_lora(folder, naming, layers, alpha, alpha_in, use_rslora, has_biases)
    source, expected = folder if form == "folder" else file, by_hand(**arguments).sample

    checkpoint = Checkpoint.open(bundle.with_name("checkpoint"), loras=[source])
    merged = {name: checkpoint.tensor(name, torch.float32) for name in checkpoint.tensors}
    torch.testing.assert_close(merged, dict(by_hand.state_dict()), rtol=0, atol=2e-6)

    (pipe := pipeline_around(model, "Flux")).unload_lora_weights()
    assert relative_error(run(pipe, arguments), expected) > 1e-3
    if form == "state dict":
        stated = json.loads((folder / "adapter_config.json").read_text()) if alpha_in == "config" else None
        pipe.load_lora_weights(load_state_dict(str(file)), metadata=stated)
    else:
        pipe.load_lora_weights(source)
    assert relative_error(loaded := run(pipe, arguments), expected) < 5e-5

    Loras.read(Bundle.open(bundle), {"style": str(source)}, None).write(folder / "version", Copies())
    served = DeployedLoras(folder / "version" / "transformer", ["style"])
    del model._modules["adapters"]  # A server's step has no pipeline to choose for it.
    served.apply(model._step, {"style": 1.0})
    assert torch.equal(run(pipe, arguments), loaded)
    served.apply(model._step, {})


def test_a_hub_id_gives_what_its_file_does(bundle, pipe, arguments, hub, monkeypatch):  # noqa: F811
    (folder := hub.files / "v2").mkdir(parents=True)
    file, by_hand = write_lora(folder, "peft", [(LAYERS[0], 4)], 6.0, "config", False, False)
    listing = SimpleNamespace(siblings=[SimpleNamespace(rfilename=f"v2/{entry.name}") for entry in folder.iterdir()])
    monkeypatch.setattr("huggingface_hub.HfApi.model_info", lambda *_, **__: listing)
    for source, options in (("owner/flux", {}), ("owner/flux", {"subfolder": "v2", "weight_name": file.name})):
        pipe.load_lora_weights(source, **options)
        assert relative_error(run(pipe, arguments), by_hand(**arguments).sample) < 5e-5
    hub.go_offline()
    name, hub_id = f"{DOUBLE}.attn.to_k.weight", f"owner/flux/v2/{file.name}"
    checkpoint = Checkpoint.open(bundle.with_name("checkpoint"), loras=[f"{hub_id}:1"])
    torch.testing.assert_close(checkpoint.tensor(name, torch.float32), by_hand.get_parameter(name), rtol=0, atol=1e-6)
    assert Loras.read(Bundle.open(bundle), {"a": hub_id}, None).served["a"].settings.alpha == 6
    for source, message in (("owner/flux", "cannot be listed offline"), ("owner/flux/b.safetensors", "did not serve")):
        with pytest.raises(TrtAttnError, match=message):
            pipe.load_lora_weights(source)


def test_a_folder_may_hold_a_pickle_but_not_two_loras(pipe, arguments, tmp_path):
    pipe.load_lora_weights(tensors := lora(4, 0, "to_q"))
    expected = run(pipe, arguments)
    torch.save(tensors, tmp_path / "pytorch_lora_weights.bin")
    save_file(tensors, tmp_path / "renamed.bin")
    for source in (tmp_path, tmp_path / "renamed.bin"):
        pipe.load_lora_weights(source)
        assert torch.equal(run(pipe, arguments), expected)
    torch.save({"a": SimpleNamespace()}, tmp_path / "code.pt")
    with pytest.raises(TrtAttnError, match="holds more than tensors"):
        pipe.load_lora_weights(tmp_path / "code.pt")
    for name in "ab":
        save_file(tensors, tmp_path / f"{name}.safetensors")
    with pytest.raises(TrtAttnError, match="has 2 LoRAs: a.safetensors, b.safetensors"):
        pipe.load_lora_weights(tmp_path)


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


def test_a_deep_copy_has_loras_of_its_own(pipe, arguments):
    base, bare = run(pipe, arguments), SimpleNamespace(transformer=copy.deepcopy(pipe.transformer))
    pipe.load_lora_weights(lora(4, 0))
    adapted, copied = run(pipe, arguments), SimpleNamespace(transformer=copy.deepcopy(pipe.transformer))
    assert relative_error(adapted, base) > 0.01 and torch.equal(run(bare, arguments), base)
    pipe.unload_lora_weights()
    assert torch.equal(run(copied, arguments), adapted) and torch.equal(run(pipe, arguments), base)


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
            "norm_q.weight is not a plain low-rank change.*--lora FILE",
        ),
        (lambda pipe: pipe.load_lora_weights(lora_for({"x_embedder": (256, 128)}, "transformer.")), "widens.*--lora"),
        (
            lambda pipe: pipe.load_lora_weights(
                lora(4, 0) | {f"{TO_Q}.lora_A.weight": torch.full((4, 256), torch.nan)}
            ),
            "NaN",
        ),
        (lambda pipe: pipe.load_lora_weights(lora_for({"a.b": (8, 8)}, "unet.")), "unet.a.b.* matches no linear layer"),
        (
            lambda pipe: pipe.load_lora_weights(lora(4, 0) | {f"{TO_Q}.dora_scale": torch.ones(256)}),
            "not a plain low.*--lora",
        ),
        (lambda pipe: pipe.load_lora_weights({}), "has nothing for the transformer"),
        (lambda pipe: pipe.load_lora_weights({"state": {}}), "entry 'state' is a dict"),
        (lambda pipe: pipe.load_lora_weights("gone.safetensors"), "does not exist"),
        (
            lambda pipe: pipe.load_lora_weights(
                lora(4, 0) | lora_for({"encoder.block.0.q": (8, 8)}, "text_encoder_2.")
            ),
            "text_encoder_2 is a bundle or is not loaded",
        ),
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


def test_what_diffusers_would_drop_from_a_file_is_refused(pipe, tmp_path):
    tensors, file = lora(4, 0, "to_q"), tmp_path / "lora.safetensors"
    norm = "diffusion_model.double_blocks.0.img_attn.norm.key_norm.diff"
    for more, header, message in [
        ({f"{TO_Q}.dora_scale": torch.ones(256)}, None, "to_q.* is not a plain low-rank change"),
        ({norm: torch.ones(128)}, None, "key_norm.diff in .* is not a plain low-rank change"),
        ({}, {"init_lora_weights": "pissa"}, "changed base weights"),
    ]:
        save_file(tensors | more, file, header)
        with pytest.raises(TrtAttnError, match=message):
            pipe.load_lora_weights(tmp_path, weight_name=file.name)
    pipe.load_lora_weights(tensors | {norm: torch.zeros(128)})
    assert pipe.get_active_adapters() == ["default_0"]


def test_the_whole_difference_of_an_output_layer_is_low_rank():
    change, family = torch.randn(64, 256), family_for({"_class_name": "WanTransformer3DModel"})
    file = LoraFile.of_state_dict({"diffusion_model.head.head.diff": change})
    adapter = Adapter.of_transformer(file, TransformerTarget(family, {"proj_out.weight": (64, 256)}))
    up, down, strength = Factors.of(adapter, ["proj_out"]).weights["proj_out"]
    assert torch.equal(strength * up @ down, change)


def test_the_transformers_own_method_takes_alphas_and_files(pipe, arguments, tmp_path):
    theirs, tensors = pipeline_around(original(), "Flux"), lora(4, 0, "attn", alpha=6.0)
    theirs.load_lora_weights(dict(tensors))
    converted, alphas = pipe.lora_state_dict(dict(tensors), return_alphas=True)
    save_file(tensors, file := tmp_path / "lora.safetensors")
    for load in (
        lambda: pipe.load_lora_into_transformer(converted, alphas, pipe.transformer),
        lambda: pipe.transformer.load_lora_adapter(file),
    ):
        load()
        assert relative_error(run(pipe, arguments), run(theirs, arguments)) < 2e-5
        pipe.unload_lora_weights()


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
    monkeypatch.setattr(builder, "optimized", lambda model, *_: model)  # So it rounds as the CPU's graph does.
    trt_attn.build(folder, size="64x48", batch=2, attention="plugin", launcher="aot")
    cuda.log.clear()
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
