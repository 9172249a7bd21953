"""Step caching, against diffusers' own FirstBlockCache."""

import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

import diffusers.hooks
import pytest
import torch
from diffusers import FirstBlockCacheConfig
from diffusers.hooks._helpers import TransformerBlockMetadata, TransformerBlockRegistry
from diffusers.models.transformers import transformer_chroma
from hypothesis import given, settings
from hypothesis import strategies as st

import trt_attn
from tests.exporter.models import CASES, seeded
from tests.runtime.pipelines import bare_pipeline, feed_for, pipeline
from tests.runtime.stand_ins import Cuda, add_engine, pretend_tensorrt
from tests.runtime.test_load import paint
from tests.seeded_models import seeded_flux
from trt_attn import TrtAttnError
from trt_attn.backends.ort import CudaRunner
from trt_attn.backends.tensorrt import builder
from trt_attn.families import family_for
from trt_attn.formats import engines
from trt_attn.formats.bundle import Bundle
from trt_attn.ops import dtypes
from trt_attn.ops.accuracy import relative_error
from trt_attn.plugins.ort import session
from trt_attn.runtime import step_cache
from trt_attn.sizes import Size
from trt_attn.skipping import trajectories

pytestmark = pytest.mark.slow


# How far each step's latents lie from the first's. Small moves add up, since a skipped step is not remembered.
PATH = [0, 0.002, 0.004, 0.6, 0.602, 1.5, 1.5]


def cached(bundle, threshold=0.1, **options):
    model = trt_attn.load(bundle, **{"backend": "ort-cpu"} | options)
    model.enable_cache(FirstBlockCacheConfig(threshold))
    return model


def trajectory(arguments, path=PATH, seed=0):
    latents = arguments["hidden_states"]
    direction = torch.randn(latents.shape, generator=torch.Generator().manual_seed(seed)) * latents.float().std()
    return [arguments | {"hidden_states": (latents + far * direction).to(latents.dtype)} for far in path]


def run(model, calls, context="cond"):
    """Each call's output, and whether it was skipped."""
    results = []
    for arguments in calls:
        before = model.step_cache.skipped
        with torch.no_grad(), model.cache_context(context) if context else nullcontext():
            results.append((model(**arguments).sample, model.step_cache.skipped > before))
    return results


def run_in_diffusers(model, calls, threshold):
    """A step was computed if the last block's attention ran."""
    ran, results = [], []
    [each for name, each in model.named_modules() if name.endswith((".attn", ".attn1"))][-1].register_forward_hook(
        lambda *_: ran.append(1)
    )
    model.enable_cache(FirstBlockCacheConfig(threshold))
    for arguments in calls:
        ran.clear()
        with torch.no_grad(), model.cache_context("cond"):
            results.append((model(**arguments).sample, not ran))
    return results


@pytest.fixture(scope="module")
def model(shared_bundle):
    return cached(shared_bundle)


@pytest.fixture
def calls(shared_bundle, model):
    model._reset_stateful_cache()
    return trajectory(feed_for(Bundle.open(shared_bundle).manifest.inputs, batch=2))


def assert_equal(first, second):
    assert [skipped for _, skipped in first] == [skipped for _, skipped in second]
    assert all(torch.equal(a, b) for (a, _), (b, _) in zip(first, second, strict=True))


@settings(max_examples=5)
@given(st.lists(st.sampled_from([0.01, 0.03, 0.1, 0.5]), min_size=6, max_size=6), st.floats(0.02, 0.5))
def test_in_fp32_it_skips_diffusers_steps_and_gives_its_outputs(shared_fp32_bundle, moves, threshold):
    calls = trajectory(feed_for(Bundle.open(shared_fp32_bundle).manifest.inputs), torch.tensor(moves).cumsum(0))
    ours = run(cached(shared_fp32_bundle, threshold), calls)
    theirs = run_in_diffusers(seeded_flux().float(), calls, threshold)
    assert [skipped for _, skipped in ours] == [skipped for _, skipped in theirs]
    assert all(relative_error(a, b) < 1e-4 for (a, _), (b, _) in zip(ours, theirs, strict=True))


@pytest.mark.parametrize("case", [case for case in CASES if case != "flux3"])
def test_each_family(exported, monkeypatch, case):
    """A skipped step must be far nearer to diffusers' cached output than that is to the uncached one."""
    (name, changes, options), bundle = CASES[case], exported(case)
    dtype, family = (
        dtypes.TORCH[options.get("dtype", "bf16")],
        family_for(bundle.manifest.source.config, options.get("controlnet")),
    )
    arguments = family.example_inputs(Size(4 * family.patch, 3 * family.patch), 2, 7, torch.Generator().manual_seed(0))
    arguments = torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, arguments
    )
    calls = trajectory(arguments, [0, 0, 0.75, 8])
    model, original = cached(bundle.path), seeded(name, **changes).type(dtype)
    model.step_cache.threshold = threshold = between_the_last_two(model, calls, monkeypatch)
    assert all(map(CudaRunner.can_size_outputs, (part.graph for part in model.step_cache.runner.split.graphs.values())))
    ours = run(model, calls)
    with torch.no_grad():
        uncached = original(**calls[2]).sample
    theirs = run_in_diffusers(with_cache_support(original, monkeypatch), calls, threshold)
    assert [skipped for _, skipped in ours] == [skipped for _, skipped in theirs] == [False, True, True, False]
    assert relative_error(ours[2][0], theirs[2][0]) < relative_error(uncached, theirs[2][0]) / 3


def between_the_last_two(model, calls, monkeypatch):
    """A threshold between their changes of the first block's residual."""
    change, seen = step_cache.relative_change, []
    with monkeypatch.context() as patch:
        patch.setattr(trajectories._Trajectory, "continues_with", lambda *_: True)
        patch.setattr(step_cache, "relative_change", lambda *pair: seen.append(change(*pair)) or 0)
        run(model, calls, "probe")
    return (seen[-2] * seen[-1]) ** 0.5


def with_cache_support(model, monkeypatch):
    """diffusers' cache does not know Chroma's blocks, and fails on FLUX.2's last, which returns one joined stream."""
    TransformerBlockRegistry.get(diffusers.models.attention.BasicTransformerBlock)  # It fills the registry.
    for kind, indices in (("ChromaTransformerBlock", (1, 0)), ("ChromaSingleTransformerBlock", (0, None))):
        metadata = TransformerBlockMetadata(*indices, _cls=getattr(transformer_chroma, kind))
        monkeypatch.setitem(TransformerBlockRegistry._registry, metadata._cls, metadata)
    if type(model).__name__.startswith(("Chroma", "Flux2")):
        hook = diffusers.hooks.first_block_cache.FBCBlockHook
        forward = hook.new_forward

        def joined(self, module, *args, **kwargs):
            state = self.state_manager.get_state()
            if not (self.is_tail and state.should_compute):
                return forward(self, module, *args, **kwargs)
            (image, text), output = state.head_block_output, self.fn_ref.original_forward(*args, **kwargs)
            state.tail_block_residuals = output[:, text.shape[1] :] - image, output[:, : text.shape[1]] - text
            return output

        monkeypatch.setattr(hook, "new_forward", joined)
    return model


def test_computed_steps_are_the_whole_graphs_and_disabling_restores_them(shared_bundle, calls):
    whole, model = trt_attn.load(shared_bundle, backend="ort-cpu"), cached(shared_bundle)
    results = run(model, calls)
    assert [skipped for _, skipped in results] == [False, True, True, False, True, False, True]
    exact = [torch.equal(x, whole(**call).sample) for (x, _), call in zip(results, calls, strict=True)]
    assert exact[:4] == [True, False, False, True]
    model.disable_cache()
    assert not model.is_cache_enabled
    assert torch.equal(model(**calls[1]).sample, whole(**calls[1]).sample)


def test_a_bundle_of_the_first_release_needs_no_new_export(released):
    calls = trajectory(feed_for(Bundle.open(released / "bundle").manifest.inputs))[:2]
    (full, _), (estimate, skipped) = run(cached(released / "bundle"), calls)
    whole = trt_attn.load(released / "bundle", backend="ort-cpu")
    assert torch.equal(full, whole(**calls[0]).sample)
    assert skipped
    assert relative_error(estimate, whole(**calls[1]).sample) < 0.02


@pytest.mark.parametrize("contexts", [("cond", "uncond"), (None, None)])
def test_branches_of_guidance_keep_apart(model, calls, contexts):
    others = [each | {"encoder_hidden_states": -each["encoder_hidden_states"]} for each in calls]
    alone = [run(model, calls, "first"), run(model, others, "second")]
    together = [
        [run(model, [call], name)[0] for call, name in zip(pair, contexts, strict=True)]
        for pair in zip(calls, others, strict=True)
    ]
    for branch, expected in zip(zip(*together, strict=True), alone, strict=True):
        assert_equal(branch, expected)


def test_threads_keep_apart(model, calls):
    expected = run(model, calls)
    with ThreadPoolExecutor(1) as pool:
        assert_equal(pool.submit(run, model, calls[::-1][:1]).result(), [(run(model, calls[-1:], "new")[0][0], False)])
        pool.submit(model._reset_stateful_cache).result()
        assert_equal(pool.submit(run, model, calls).result(), expected)


@pytest.mark.parametrize("stop_at", [None, 0, 1])
def test_nothing_leaks_into_the_next_image_even_from_one_that_was_stopped(shared_bundle, stop_at):
    def stop(pipe, step, *_):
        if step == stop_at:
            raise KeyboardInterrupt
        return {}

    pipe = pipeline("flux1")
    pipe.transformer = cached(shared_bundle, float("inf"))
    expected = paint(pipe)
    assert (pipe.transformer.step_cache.calls, pipe.transformer.step_cache.skipped) == (3, 2)
    with suppress(KeyboardInterrupt):
        paint(
            pipe, latents=torch.randn(1, 12, 64, generator=torch.Generator().manual_seed(9)), callback_on_step_end=stop
        )
    assert torch.equal(paint(pipe), expected)


@pytest.mark.parametrize("changed", [None, "encoder_hidden_states", "pooled_projections", "guidance", "hidden_states"])
def test_an_image_that_starts_late_takes_nothing_from_a_stopped_one(model, calls, monkeypatch, changed):
    monkeypatch.setattr(model.step_cache, "threshold", float("inf"))
    later = calls[2] | {"timestep": calls[2]["timestep"] / 2} | ({changed: -calls[2][changed]} if changed else {})
    assert [skipped for _, skipped in run(model, [*calls[:2], later])] == [False, True, changed is None]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("stop_after", "error"),
    [(3, KeyboardInterrupt), (4, RuntimeError)],
    ids=["between the branches", "between steps"],
)
def test_image_to_image_takes_nothing_from_a_stopped_image_of_the_same_prompt(
    model, calls, monkeypatch, mode, stop_after, error
):
    """Its calls could be the stopped image's next ones: same prompt, lower timesteps, and nearly the same latents."""
    monkeypatch.setattr(model.step_cache, "threshold", float("inf"))
    pipe, cache = bare_pipeline("FluxPipeline", transformer=model), model.step_cache
    text, pooled, latents = (calls[0][x][:1] for x in ("encoder_hidden_states", "pooled_projections", "hidden_states"))
    options = {"prompt_embeds": text, "pooled_prompt_embeds": pooled, "true_cfg_scale": 2, "output_type": "latent"}
    options |= {"negative_prompt_embeds": -text, "negative_pooled_prompt_embeds": -pooled, "height": 64, "width": 64}

    def draw(sigmas):
        with mode():
            return pipe(latents=8 * latents, sigmas=sigmas, **options).images

    def stop(*_):
        if cache.calls - start == stop_after:
            raise error

    expected, start = draw([0.5, 0.4, 0.3]), cache.calls
    with model.register_forward_pre_hook(stop), pytest.raises(error):
        draw([0.9, 0.8, 0.7, 0.6])
    skipped = cache.skipped
    assert torch.equal(draw([0.5, 0.4, 0.3]), expected)
    assert cache.skipped - skipped == 4


def test_the_cache_can_be_enabled_from_another_directory(shared_bundle, monkeypatch, tmp_path):
    monkeypatch.chdir(shared_bundle.parent)
    model = trt_attn.load(shared_bundle.name, backend="ort-cpu")
    monkeypatch.chdir(tmp_path)
    model.enable_cache(FirstBlockCacheConfig())
    assert model.is_cache_enabled


def test_another_size_or_an_error_starts_afresh(model, calls, shared_bundle, monkeypatch):
    smaller = feed_for(Bundle.open(shared_bundle).manifest.inputs, image_tokens=4)
    assert [skipped for _, skipped in run(model, [calls[0], smaller, smaller])] == [False, False, True]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(session, "run", lambda *_: 1 / 0)
        run(model, [smaller])
    assert not run(model, [smaller])[0][1]


def test_the_whole_graph_is_freed_before_the_parts_load(shared_bundle, monkeypatch):
    model, create, alive = trt_attn.load(shared_bundle, backend="ort-cpu"), session.create_session, []
    whole = weakref.ref(model._step.runner)
    monkeypatch.setattr(session, "create_session", lambda *a, **k: alive.append(whole()) or create(*a, **k))
    model.enable_cache(FirstBlockCacheConfig())
    assert alive == [None] * 3
    names = [name for part in model.step_cache.runner.split.graphs.values() for name in part.graph.initializers]
    weights = [name for name in names if not name.startswith("constants/")]
    assert len(weights) == len(set(weights)) > 50


def test_on_tensorrt_with_cuda_graphs(monkeypatch, bundle, model, calls):
    pretend_tensorrt(monkeypatch, cuda := Cuda(monkeypatch), bundle)
    cuda.current = cuda.stream(7)
    add_engine(bundle, size="64", batch="2")
    with pytest.raises(TrtAttnError, match="without --step-cache. Run: trt-attn build .* --step-cache --size 64x64 "):
        cached(bundle, backend="tensorrt")
    monkeypatch.setattr(builder, "optimized", lambda model, *_: model)  # So it rounds as the CPU's graph does.
    path = trt_attn.build(bundle, size=64, batch=2, attention="plugin", launcher="aot", step_cache=True)
    cuda.log.clear()
    assert len(engines.stored(Bundle.open(bundle))[path].plans) == 3
    assert_equal(run(on_gpu := cached(bundle, backend="tensorrt", cuda_graph=True), calls), run(model, calls))
    assert len({id(part._workspace) for part in on_gpu.step_cache.runner._runners.values()}) == 1
    # The body's first run enlarges the shared workspace, so the head needs one more plain run.
    assert (cuda.log.count("run on 7"), cuda.log.count("replay")) == (2 + 1 + 1, 5 + 2 + 6)
    assert torch.equal(trt_attn.load(bundle, backend="tensorrt")(**calls[0]).sample, run(model, calls, "new")[0][0])


def test_the_real_builder_takes_the_parts_of_a_video_model(exported, tmp_path, monkeypatch):
    """Its blocks have a token count that none of the graph's inputs has."""
    monkeypatch.setattr("trt_attn.plugins.cuda.device.gpus", tuple)
    folder = shutil.copytree(exported("wan").path, tmp_path / "bundle")
    path = trt_attn.build(folder, size="32..64", batch="1..2", frames="1..5", step_cache=True)
    with engines.mapped(path) as plans:
        assert [bytes(plan[:4]) for plan in plans] == [path.read_bytes()[:4]] * 3
        assert sum(map(len, plans)) > 0.9 * exported("wan").manifest.weights_bytes


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (diffusers.TaylorSeerCacheConfig(), "cannot honour a TaylorSeerCacheConfig"),
        *((FirstBlockCacheConfig(each), "use a number of 0 or more") for each in (-1, float("nan"), "0.1", None)),
    ],
)
def test_a_bad_config_is_refused(model, monkeypatch, config, message):
    with pytest.raises(TrtAttnError, match="already been enabled"):
        model.enable_cache(FirstBlockCacheConfig())
    monkeypatch.setattr(model, "step_cache", None)
    with pytest.raises(TrtAttnError, match=message):
        model.enable_cache(config)


@pytest.mark.parametrize(
    ("function", "config"),
    [
        ("apply_first_block_cache", FirstBlockCacheConfig()),
        ("apply_faster_cache", diffusers.FasterCacheConfig(current_timestep_callback=int)),
        ("apply_mag_cache", diffusers.MagCacheConfig(calibrate=True)),
        (
            "apply_pyramid_attention_broadcast",
            diffusers.PyramidAttentionBroadcastConfig(2, current_timestep_callback=int),
        ),
        ("apply_sea_cache", diffusers.hooks.SeaCacheConfig()),
        ("apply_taylorseer_cache", diffusers.TaylorSeerCacheConfig()),
        ("apply_text_kv_cache", diffusers.hooks.TextKVCacheConfig()),
        ("apply_taylorseer_cache", diffusers.TaylorSeerCacheConfig(cache_identifiers=[r"single.*\.1\.proj_mlp"])),
        ("apply_layer_skip", diffusers.LayerSkipConfig([1])),
    ],
)
def test_diffusers_free_functions_are_refused_and_change_nothing(model, function, config):
    with pytest.raises(TrtAttnError, match="A bundle has no PyTorch blocks"):
        getattr(diffusers.hooks, function)(model, config)
    assert not any("forward" in vars(module) for module in model.modules())


def test_group_offloading_leaves_it_working(shared_bundle, calls):
    model = trt_attn.load(shared_bundle, backend="ort-cpu")
    expected = model(**calls[0]).sample
    diffusers.hooks.apply_group_offloading(model, "cpu", num_blocks_per_group=1)
    assert torch.equal(model(**calls[0]).sample, expected)
