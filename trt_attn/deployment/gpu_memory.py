"""What a deployment needs of each GPU's memory, with all of its instances.

With a pipeline, that is `text_to_image` alone. `serve` lets `transformer` load a second copy only if there is room.
"""

import logging

import onnx_ir as ir

from trt_attn.backends import gpu_needs, gpu_plan, memory
from trt_attn.exporter.checkpoint.pipeline_files import PipelineFiles
from trt_attn.formats import engines
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.engines import Engine
from trt_attn.formats.gpu_needs import GpuNeeds
from trt_attn.formats.repository import Deployment

log = logging.getLogger(__name__)


def with_gpu_needs(
    deployment: Deployment,
    bundle: Bundle,
    graph: ir.Graph,
    engine: Engine | None,
    pipeline: PipelineFiles | None,
    graph_bounds: gpu_needs.Bounds | None,
) -> Deployment:
    """The deployment with its needs recorded. Raises RequirementError if the engine's kind of GPU is too small.

    Without an engine that has run, the GPU is not known before `serve`. `graph_bounds` are as in `Interface`.
    """
    needs = _needs(deployment, bundle, graph, engine, pipeline, graph_bounds)
    if engine and (run := engines.read_record(engine.path).run):
        plan = gpu_plan.plan(needs, memory.stated_gpu_bytes() or run.gpu_bytes, "This deployment")
        log.info("On each %s it will need %s, by estimate.%s", engine.config.gpu, plan, plan.compromises())
    return deployment.model_copy(update={"gpu_needs": needs})


def _needs(
    deployment: Deployment,
    bundle: Bundle,
    graph: ir.Graph,
    engine: Engine | None,
    pipeline: PipelineFiles | None,
    graph_bounds: gpu_needs.Bounds | None,
) -> GpuNeeds:
    ranges = dict(deployment.ranges)
    if deployment.padded_text:
        ranges["text_tokens"] = ranges["text_tokens"][0], max(ranges["text_tokens"][1], deployment.padded_text[1])
    if engine and deployment.backend == "tensorrt" and not pipeline:
        # That backend shares one engine, but reserves the largest shapes' activations for every instance.
        needs = gpu_needs.for_engine(bundle, graph, engine, engine.config.bounds)
        overrides = {"shares_weights": True, "ranges_set_by": "build", "streaming": "unsupported"}
    elif engine:
        needs = gpu_needs.for_engine(bundle, graph, engine, graph_bounds or ranges)
        overrides = {"ranges_set_by": "deploy"}
    else:
        needs = gpu_needs.for_ort(bundle, graph, graph_bounds or ranges)
        overrides = {"ranges_set_by": "deploy"}
        if deployment.runtime == "ort-cpu":
            overrides |= {"weights": 0, "lora_inputs": 0, "per_token": 0}
    if bundle.manifest.source.family is None:
        overrides["ranges_set_by"] = None
    if pipeline:
        latents = ranges["latent_height"][1] * ranges["latent_width"][1] if "latent_height" in ranges else 0
        most_pixels = (latents // 4 or ranges["image_tokens"][1]) * deployment.patch**2  # of an image or a frame
        exported = {} if deployment.runtime == "ort-cpu" else pipeline.exported
        overrides["pipeline"] = gpu_needs.for_pipeline(
            pipeline.paths(), bundle, most_pixels, exported, on_ort=engine is None
        )
    processes = int(deployment.backend == "python" or pipeline is not None)
    return needs.model_copy(
        update=overrides | {"instances": deployment.settings.instances or 1, "processes_per_instance": processes}
    )
