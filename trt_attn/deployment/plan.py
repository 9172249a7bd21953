"""Everything that `deploy` decides, and refuses, before it writes."""

import logging
import shlex
from dataclasses import dataclass

import onnx_ir as ir

from trt_attn.backends import choice
from trt_attn.backends.choice import SIMULATED
from trt_attn.backends.limits import Limits
from trt_attn.backends.signature import OUTPUT
from trt_attn.backends.split import Split
from trt_attn.deployment.interface import Interface
from trt_attn.deployment.loras import Loras
from trt_attn.errors import InputError, check_count, check_threshold, one_of
from trt_attn.exporter.checkpoint.pipeline_files import PipelineFiles
from trt_attn.formats import engines, repository
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.engines import Engine
from trt_attn.formats.repository import Deployment, PipelineConfig, Settings
from trt_attn.plugins.cuda.variant import Target

log = logging.getLogger(__name__)

_MAX_STEPS, _MAX_INSTANCES = 100, 64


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


def make_plan(
    bundle: Bundle, backend: str | None, pipeline: PipelineFiles | None, asked: Settings, previous: Deployment | None
) -> Plan:
    """An option that is not in `asked` keeps its value from the `previous` version."""
    settings = previous.settings.model_copy(update=asked.given()) if previous else asked
    backend = backend or (previous.backend if previous else None)
    runtime, cuda_graph = None if settings.runtime == "auto" else settings.runtime, bool(settings.cuda_graph)
    one_of("backend", backend or "python", repository.BACKENDS)
    one_of("runtime", runtime or "auto", ("auto", *choice.BACKENDS))
    check_count("--instances", settings.instances, _MAX_INSTANCES)
    check_count("--max-steps", settings.max_steps, 10_000)
    check_count("--max-queue", settings.max_queue, 100_000)
    check_threshold("--cache-threshold", settings.cache_threshold)
    instances, max_steps = settings.instances or 1, settings.max_steps or _MAX_STEPS
    archs = list(dict.fromkeys(Target.of(each).arch for each in settings.arch or ()))
    model, options = bundle.load_model(), bundle.manifest.options

    loras = Loras.read(bundle, settings.lora or {}, pipeline)
    needs_python = settings.runtime or cuda_graph or settings.cache_threshold or loras.inputs
    backend = backend or ("python" if needs_python else None)
    if loras.inputs and backend != "python":
        raise InputError(
            f"{bundle.path} has LoRA inputs, which the {backend} backend would need in every request. "
            "Deploy to a new folder with --backend python, or export without --max-lora-rank."
        )
    if cuda_graph and runtime not in (None, "tensorrt"):
        raise InputError(f"--cuda-graph is for --runtime tensorrt, not {runtime}. Change one, or give --no-cuda-graph.")
    backend, engine = _choose_backend(bundle, backend, "tensorrt" if cuda_graph else runtime, cuda_graph)
    if settings.cache_threshold:
        _check_can_cache(bundle, model, backend, engine, pipeline is not None)
    _refuse_unused(asked, backend, pipeline is not None, options.portable)

    interface = (
        Interface.of_transformer(bundle, model.graph, engine, settings, pipeline)
        if bundle.manifest.source.family
        else Interface.of_module(bundle, model.graph, engine, settings)
    )
    # Released versions of Triton's ONNX Runtime backend reject bf16.
    specs = interface.inputs | interface.outputs
    sent_as_fp32 = [name for name, spec in specs.items() if backend == "onnxruntime" and spec.dtype == "bf16"]
    wire = specs | {name: specs[name].model_copy(update={"dtype": "fp32"}) for name in sent_as_fp32}
    deployment = Deployment(
        backend=backend,
        inputs={name: wire[name] for name in interface.inputs},
        output=wire[OUTPUT] if bundle.manifest.source.family else None,
        module_outputs={} if bundle.manifest.source.family else {name: wire[name] for name in interface.outputs},
        # A matrix product's bits may depend on the batch around a sample, which `deterministic` rules out.
        # Two requests may want different LoRAs.
        batches=interface.batches and not (options.deterministic or loras.inputs),
        dtype=options.dtype,
        config=bundle.manifest.source.config,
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
            )
            if pipeline
            else None
        ),
        sent_as_fp32=sent_as_fp32,
        settings=Settings(**settings.given()),
        loras=list(loras.served) if loras.inputs else None,
    )
    return Plan(bundle, model, deployment, interface.limits, engine, pipeline, instances, archs, loras)


def _refuse_unused(asked: Settings, backend: str, images: bool, portable: bool) -> None:
    has_limits = backend == "python" or images
    for option, unused, purpose in (
        ("--runtime", asked.runtime and backend != "python", "--backend python"),
        ("--cuda-graph", asked.cuda_graph and backend != "python", "--backend python"),
        ("--arch", asked.arch and (backend != "onnxruntime" or portable), "our kernels on --backend onnxruntime"),
        ("--max-steps", asked.max_steps is not None and not images, "text_to_image"),
        *(
            (f"--{key}", x is not None and not has_limits, "--backend python and text_to_image")
            for key, x in asked.ranges.items()
        ),
    ):
        if unused:
            raise InputError(f"{option} is for {purpose}, which this deployment does not have. Leave it out.")


def _check_can_cache(bundle: Bundle, model: ir.Model, backend: str, engine: Engine | None, images: bool) -> None:
    """It may have been kept from the last version, so each remedy includes turning it off."""
    problem = None
    if not images:
        problem = "is for text_to_image, which this version does not have. Deploy it too"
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
        found = "only engines of other weights" if any(gpus) else "only a TensorRT-RTX engine" if gpus else "no engine"
        obstacle = f"{bundle.path} has {found}", f"On a GPU machine with TensorRT, run: {build}"
    elif engine.config.launcher == "cupy" and (backend != "python" or cuda_graph):
        obstacle = f"{engine.path} launches its kernels from Python", f"Build it without --launcher cupy: {build}"
    elif engine.config.step_cache and backend != "python":
        obstacle = f"{engine.path} is in three parts, for step caching", "Use --backend python."
    elif engine.config.weight_streaming and backend != "python":
        obstacle = f"{engine.path} streams weights, for which that backend sets no budget", "Use --backend python."

    if obstacle and "tensorrt" in (backend, runtime):
        raise InputError("TensorRT could not load this deployment: {}. {}".format(*obstacle))
    if obstacle and backend is None:
        log.warning("Using Triton's Python backend, not its TensorRT backend: %s.", obstacle[0])
    return backend or ("python" if obstacle else "tensorrt"), engine
