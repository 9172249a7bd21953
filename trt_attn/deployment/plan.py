"""Everything that `deploy` decides, and refuses, before it writes."""

import logging
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from trt_attn.backends import choice
from trt_attn.backends.choice import SIMULATED
from trt_attn.backends.limits import Limits
from trt_attn.backends.signature import OUTPUT, unenforced_guard
from trt_attn.backends.split import Split
from trt_attn.backends.tensorrt.backend import engine_limits
from trt_attn.deployment.gpu_memory import with_gpu_needs
from trt_attn.deployment.interface import Interface
from trt_attn.deployment.lora_changes import LoraChanges
from trt_attn.deployment.loras import Loras
from trt_attn.deployment.pipeline import PipelineChoice, padded_text
from trt_attn.deployment.served import Served
from trt_attn.errors import InputError, check_count, one_of
from trt_attn.exporter.checkpoint.pipeline_files import PipelineFiles, without_local_paths
from trt_attn.families import pipeline_for
from trt_attn.families.qwen_image import check_takes_references
from trt_attn.formats import engines, repository
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.engines import Engine
from trt_attn.formats.repository import TEXT_TO_IMAGE, Deployment, PipelineConfig, Settings
from trt_attn.formats.tuning import Skipping
from trt_attn.lora.inputs import LoraInputs
from trt_attn.plugins.cuda.variant import Target
from trt_attn.serving.protocol import MAX_GUIDANCE

log = logging.getLogger(__name__)

_MAX_STEPS, _MAX_INSTANCES = 100, 64
_SKIPPING = {"forecast", "cache_threshold"}


@dataclass(frozen=True)
class Plan:
    bundle: Bundle
    model: ir.Model
    deployment: Deployment
    limits: Limits
    engine: Engine | None
    pipeline: PipelineFiles | None
    instances: int
    archs: list[str]
    loras: Loras
    graph_engines: dict[Path, Engine]  # of the transformer and the exported parts, by the folder of the graph


def make_plan(
    bundle: Bundle,
    backend: str | None,
    chosen: PipelineChoice,
    lora_changes: LoraChanges,
    asked: Settings,
    served: Served | None,
) -> Plan:
    """Decide and check the new version. An option that is not in `asked` keeps its value from the `served` version."""
    settings = asked.model_copy(update=kept_settings(asked, served))
    backend = backend or (served.deployment.backend if served else None)
    runtime = None if settings.runtime == "auto" else settings.runtime
    cuda_graph = bool(settings.cuda_graph)
    one_of("backend", backend or "python", repository.BACKENDS)
    one_of("runtime", runtime or "auto", ("auto", *choice.BACKENDS))
    _check_numbers(settings)
    skipping = _skipping(bundle, settings, chosen).with_sparsity(_sparsity(bundle, settings, chosen))
    instances = settings.instances or 1
    max_steps = settings.max_steps or _MAX_STEPS
    archs = list(dict.fromkeys(Target.of(arch).arch for arch in settings.arch or ()))
    is_learned = chosen.files is not None and not bundle.manifest.has_fixed_inputs
    if is_learned:
        _check_learned(bundle, backend, skipping)
    else:
        bundle.require_single_graph("Triton")
    model = bundle.shared_model
    options = bundle.manifest.options

    lora_inputs = LoraInputs.of(bundle.manifest)
    # With a pipeline, `text_to_image` holds the weights, and any other backend would load them again.
    needs_python = chosen.files or settings.runtime or cuda_graph or skipping.cache_threshold or lora_inputs
    backend = backend or ("python" if needs_python or bundle.takes_sparsity else None)
    if bundle.takes_sparsity and backend != "python":
        raise InputError(
            f"{bundle.path} has an input for its sparsity, which the {backend} backend would need in every request. "
            "Deploy to a new folder with --backend python, or export without --sparse-attention."
        )
    if lora_inputs and backend != "python":
        raise InputError(
            f"{bundle.path} has LoRA inputs, which the {backend} backend would need in every request. "
            "Deploy to a new folder with --backend python, or export without --max-lora-rank."
        )
    if cuda_graph and runtime not in (None, "tensorrt"):
        raise InputError(f"--cuda-graph is for --runtime tensorrt, not {runtime}. Change one, or give --no-cuda-graph.")
    backend, engine = _choose_backend(bundle, backend, "tensorrt" if cuda_graph else runtime, cuda_graph)
    if skipping.cache_threshold:
        _check_can_cache(bundle, model, backend, engine, chosen.files is not None)

    graph_engines = _graph_engines(bundle, chosen.files, engine) if engine else {}
    if chosen.files and is_learned:
        interface = Interface.of_pipeline(bundle, graph_engines, settings, chosen.files)
    else:
        interface = Interface.of(bundle, model.graph, engine, settings, chosen.files)
    padded = None
    if chosen.files:
        if pipeline_for(chosen.files.class_name).editing and not is_learned:
            check_takes_references(bundle.manifest.source.config)
        longest_prompt = interface.limits.ranges["text_tokens"][1]
        length = settings.max_sequence_length
        can_leave_out = served is None or served.images is None
        padded = padded_text(bundle, chosen.files, engine, longest_prompt, length, can_leave_out)
        if asked.text_tokens and not asked.max_sequence_length:
            _warn_of_shorter_prompts(chosen.files, longest_prompt, length)
    pipeline = chosen.files
    _refuse_unused(asked, backend, chosen, options.portable)

    incomplete_loras = lora_changes.incomplete(served, has_pipeline=pipeline is not None)
    lora_changes.check_second(bundle, pipeline)
    loras = Loras.read(bundle, lora_changes.added, chosen.files, lora_changes.kept, served)
    # Released versions of Triton's ONNX Runtime backend reject bf16.
    specs = interface.inputs | interface.outputs
    sent_as_fp32 = [name for name, spec in specs.items() if backend == "onnxruntime" and spec.dtype == "bf16"]
    wire = specs | {name: specs[name].model_copy(update={"dtype": "fp32"}) for name in sent_as_fp32}
    outputs = {name: wire[name] for name in interface.outputs}
    output = outputs.pop(OUTPUT) if bundle.manifest.source.family else None
    deployment = Deployment(
        backend=backend,
        inputs={name: wire[name] for name in interface.inputs},
        output=output,
        module_outputs=outputs,
        # A matrix product's bits may depend on the batch around a sample, which `deterministic` rules out.
        # Two requests may want different LoRAs.
        batches=interface.batches and not (options.deterministic or lora_inputs),
        dtype=options.dtype,
        config=without_local_paths(bundle.manifest.source.config),
        patch=bundle.manifest.patch,
        ranges=interface.limits.ranges,
        warm_up=interface.warm_up,
        runtime=runtime,
        cuda_graph=cuda_graph,
        tensorrt=engine.config.version if engine else None,
        gpu=engine.config.gpu if engine else None,
        pipeline=(
            PipelineConfig(
                class_name=pipeline.class_name,
                variant=pipeline.variant,
                max_steps=max_steps,
                loras={name: loras.always_on.get(name) for name in loras.text_encoder},
                exported=list(pipeline.exported),
                longest_side=_longest_side(bundle, pipeline, graph_engines),
                named=chosen.named,
            )
            if pipeline
            else None
        ),
        sent_as_fp32=sent_as_fp32,
        settings=Settings(**settings.given()),
        loras=lora_changes.names if lora_inputs else None,
        second_loras=lora_changes.for_second,
        incomplete_loras=incomplete_loras,
        replaced=served.version if served else None,
        transformer_only=chosen.transformer_only,
        padded_text=padded,
        skipping=skipping,
        tuned_steps=bundle.manifest.tuned.steps if bundle.manifest.tuned else None,
        name=_model_name(bundle),
    )
    deployment = with_gpu_needs(deployment, bundle, model.graph, engine, chosen.files, interface.graph_bounds)
    return Plan(bundle, model, deployment, interface.limits, engine, pipeline, instances, archs, loras, graph_engines)


def _model_name(bundle: Bundle) -> str:
    """The source's id on the Hub, or the name of its pipeline's folder or of its file."""
    path = bundle.source.resolve() if bundle.manifest.is_transformer else bundle.path.resolve()
    if cached := [part for part in path.parts if part.startswith("models--")]:
        return cached[-1].removeprefix("models--").replace("--", "/")
    return path.parent.name if path.name == "transformer" else path.name.removesuffix(".safetensors")


def _check_learned(bundle: Bundle, backend: str | None, skipping: Skipping) -> None:
    if backend not in (None, "python"):
        raise InputError(
            f"{bundle.path} is served only through its pipeline, which the {backend} backend cannot run. "
            "Deploy to a new folder with --backend python."
        )
    if skipping.cache_threshold:
        raise InputError("--cache-threshold is for a graph with fixed inputs. Give --forecast, or --cache-threshold 0.")


def _graphs(bundle: Bundle, pipeline: PipelineFiles | None) -> list[Bundle]:
    return [graph for part in (bundle, *(pipeline.exported.values() if pipeline else ())) for graph in part.graphs()]


def _graph_engines(bundle: Bundle, pipeline: PipelineFiles | None, engine: Engine) -> dict[Path, Engine]:
    """An engine for each graph, for the same TensorRT and GPU as `engine`, which is the first graph's."""
    identity = engine.config.model_dump(include={"builder", "version", "gpu"})
    found = {bundle.path: engine}
    for graph in _graphs(bundle, pipeline)[1:]:
        if (match := engines.newest(graph, lambda config: config.matches(identity))) is None:
            raise InputError(
                f"{graph.path} has no engine for TensorRT {engine.config.version} on {engine.config.gpu}, though the "
                "transformer has. Run trt-attn build on a bundle that has both, or deploy with --runtime ort-cuda."
            )
        found[graph.path] = match
    return found


def _longest_side(bundle: Bundle, pipeline: PipelineFiles, graph_engines: dict[Path, Engine]) -> int | None:
    """The longest side of an image that the engines cover. Most transformers' limit only the area."""
    sides = []
    for graph in _graphs(bundle, pipeline):
        if (engine := graph_engines.get(graph.path)) and (ranges := graph.manifest.source.ranges):
            sides += ranges.longest_sides(engine.config.bounds)
    return min(sides, default=None)


def kept_settings(asked: Settings, served: Served | None) -> dict[str, Any]:
    """The last version's options that still hold. One way to skip steps replaces the other."""
    replaced = set(asked.given())
    if replaced & _SKIPPING:
        replaced |= _SKIPPING
    last = served.deployment.settings.given() if served else {}
    return {name: value for name, value in last.items() if name not in replaced}


def _skipping(bundle: Bundle, settings: Settings, chosen: PipelineChoice) -> Skipping:
    """How `text_to_image` will skip steps: as the options say, or else as `tune` chose."""
    if asked := Skipping.of_options(settings.forecast, settings.cache_threshold):
        if asked.forecast and not chosen.files:
            raise InputError(
                f"--forecast is for {TEXT_TO_IMAGE}, which this version lacks. Give --pipeline, or --forecast 1."
            )
        return asked if asked.cache_threshold != 0 else Skipping()
    if not (tuned := bundle.manifest.tuned):
        return Skipping()
    if tuned.skipping.skips and not chosen.files:
        log.warning(
            "tune chose %s, which only %s would use. Give --pipeline to serve it.", tuned.skipping, TEXT_TO_IMAGE
        )
        return Skipping()
    return tuned.skipping


def _sparsity(bundle: Bundle, settings: Settings, chosen: PipelineChoice) -> float | None:
    """The threshold of `text_to_image`'s sparse attention. A request to `transformer` shows no step, and is dense."""
    bundle.check_sparsity(settings.sparsity)
    if settings.sparsity and not chosen.files:
        raise InputError(
            f"--sparsity is for {TEXT_TO_IMAGE}, which this version lacks. Give --pipeline, or --sparsity 0."
        )
    return Skipping.chosen(bundle.manifest.tuned, None, None, settings.sparsity).sparsity if chosen.files else None


def _check_numbers(settings: Settings) -> None:
    check_count("--instances", settings.instances, _MAX_INSTANCES)
    check_count("--max-steps", settings.max_steps, 10_000)
    check_count("--steps", settings.steps, settings.max_steps or _MAX_STEPS)
    check_count("--max-sequence-length", settings.max_sequence_length, 100_000)
    check_count("--max-queue", settings.max_queue, 100_000)
    guidance = settings.guidance
    if guidance is not None and (type(guidance) not in (int, float) or not 0 <= guidance <= MAX_GUIDANCE):
        raise InputError(f"--guidance is {guidance!r}; use a number from 0 to {MAX_GUIDANCE}.")


def _warn_of_shorter_prompts(files: PipelineFiles, longest_prompt: int, kept_length: int | None) -> None:
    """A wider --text-tokens does not lengthen the padding, since that would change every image."""
    model_length = pipeline_for(files.class_name).max_sequence_length
    if kept_length and kept_length < min(longest_prompt, model_length):
        log.warning(
            "Prompts still may have only %d tokens, the last version's --max-sequence-length. "
            "For more, give --max-sequence-length %d, which changes images to diffusers' own.",
            *(kept_length, model_length),
        )


def _refuse_unused(asked: Settings, backend: str, chosen: PipelineChoice, portable: bool) -> None:
    images = chosen.files is not None
    has_limits = backend == "python" or images
    for option, unused, purpose in (
        ("--runtime", asked.runtime and backend != "python", "--backend python"),
        ("--cuda-graph", asked.cuda_graph and backend != "python", "--backend python"),
        ("--arch", asked.arch and (backend != "onnxruntime" or portable), "our kernels on --backend onnxruntime"),
        ("--max-steps", asked.max_steps is not None and not images, TEXT_TO_IMAGE),
        ("--steps", asked.steps is not None and not images, TEXT_TO_IMAGE),
        ("--guidance", asked.guidance is not None and not images, TEXT_TO_IMAGE),
        ("--max-sequence-length", asked.max_sequence_length is not None and not images, TEXT_TO_IMAGE),
        *(
            (f"--{key}", value is not None and not has_limits, "--backend python and text_to_image")
            for key, value in asked.ranges.items()
        ),
    ):
        if unused:
            remedy = "Leave it out, or give --pipeline" if TEXT_TO_IMAGE in purpose else "Leave it out"
            raise InputError(f"{option} is for {purpose}, which this version does not have. {remedy}.")


def _check_can_cache(bundle: Bundle, model: ir.Model, backend: str, engine: Engine | None, images: bool) -> None:
    """Check --cache-threshold. It may have been kept from the last version, so each remedy includes turning it off."""
    problem = None
    if not images:
        problem = "is for text_to_image, which this version does not have. Give --pipeline"
    elif backend != "python":
        problem = f"needs --backend python, not {backend}. Deploy to a new folder with that"
    elif engine and not engine.config.step_cache:
        problem = f"needs an engine in three parts. Run trt-attn build {shlex.quote(str(bundle.path))} --step-cache"
    if problem:
        raise InputError(f"--cache-threshold {problem}, or give --cache-threshold 0.")
    Split.of(bundle, model)


def _choose_backend(
    bundle: Bundle, backend: str | None, runtime: str | None, cuda_graph: bool
) -> tuple[str, Engine | None]:
    """Triton's backend, and the engine that goes into the repository."""
    if backend == "onnxruntime" and (guard := unenforced_guard(bundle.manifest, {})):
        raise InputError(
            f"{bundle.path} is right only where {guard}, which Triton's ONNX Runtime backend cannot check. "
            "Use --backend python."
        )
    if backend == "onnxruntime" and (formats := bundle.manifest.formats()):
        if "nvfp4" in formats:
            raise InputError(
                "Triton's ONNX Runtime backend cannot load nvfp4 layers. Use --backend tensorrt or python."
            )
        log.warning(SIMULATED, "Triton's ONNX Runtime backend", " and ".join(formats))
    if backend == "onnxruntime" or (backend == "python" and runtime not in (None, "tensorrt")):
        return backend, None
    build = f"trt-attn build {shlex.quote(str(bundle.path))}"
    engine = engines.newest(bundle, lambda config: bool(config.gpu))
    obstacle = None
    if engine is None:
        gpus = [record.config.gpu for record in engines.stored(bundle).values()]
        holds = "only engines of other weights" if any(gpus) else "only a TensorRT-RTX engine" if gpus else "no engine"
        obstacle = f"{bundle.path} has {holds}", f"On a GPU machine with TensorRT, run: {build}"
    elif engine.config.launcher == "cupy" and (backend != "python" or cuda_graph):
        obstacle = f"{engine.path} launches its kernels from Python", f"Build it without --launcher cupy: {build}"
    elif engine.config.step_cache and backend != "python":
        obstacle = f"{engine.path} is in three parts, for step caching", "Use --backend python."
    elif engine.config.weight_streaming and backend != "python":
        obstacle = f"{engine.path} streams weights, for which that backend sets no budget", "Use --backend python."
    elif backend != "python" and (guard := unenforced_guard(bundle.manifest, engine_limits(bundle, *engine).ranges)):
        problem = f"{engine.path} takes sizes that break {guard}, which that backend cannot check"
        obstacle = problem, "Use --backend python, or build with narrower ranges."

    if obstacle and "tensorrt" in (backend, runtime):
        raise InputError("TensorRT could not load this deployment: {}. {}".format(*obstacle))
    if obstacle and backend is None:
        log.warning("Using Triton's Python backend, not its TensorRT backend: %s.", obstacle[0])
    return backend or ("python" if obstacle else "tensorrt"), engine
