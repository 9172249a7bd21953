"""The files of a new version."""

import logging
from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir

from trt_attn import progress
from trt_attn.deployment.copies import Copies
from trt_attn.deployment.plan import Plan
from trt_attn.errors import InputError
from trt_attn.exporter.checkpoint.pipeline_files import PipelineFiles, without_local_paths
from trt_attn.formats import bundle, engines
from trt_attn.formats.engines import Engine
from trt_attn.formats.manifest import Manifest
from trt_attn.formats.repository import BUNDLE, PIPELINE, PLAN, PLUGIN_LIBRARY, TEXT_TO_IMAGE, TRANSFORMER
from trt_attn.plugins import tensorrt
from trt_attn.plugins.cuda.device import default_archs
from trt_attn.plugins.ort import cuda_kernels, library_path

log = logging.getLogger(__name__)

OP_LIBRARY = "libtrt_attn_ops.so"
# Repositories name these modules, so they must stay importable in every later release.
_MODEL_PY = "from trt_attn.serving.{} import TritonPythonModel  # noqa: F401\n"


def write(plan: Plan, scratch: Path, repository: Path) -> None:
    """Fill a folder in `scratch` for each model, except for its configuration and its deployment.json."""
    backend, engine, copies = plan.deployment.backend, plan.engine, Copies()
    transformer = scratch / TRANSFORMER
    transformer.mkdir()
    if backend == "python":
        _write_bundle(plan.bundle, transformer / BUNDLE, plan.graph_engines, copies)
        _write_python_model(transformer)
    elif engine:
        copies.add_engine(transformer / PLAN, engine.path, plan.bundle)
        if engine.config.launcher == "library":
            copies.sources[scratch / PLUGIN_LIBRARY] = Path(tensorrt.library_path())
    else:
        copies.add_weights(transformer, plan.bundle)
        if not plan.bundle.manifest.options.portable:
            copies.sources[transformer / OP_LIBRARY] = Path(library_path())
    if plan.pipeline:
        folder = scratch / TEXT_TO_IMAGE / PIPELINE
        _write_pipeline(plan.pipeline, folder, copies)
        for name, part in plan.pipeline.exported.items():
            _write_bundle(part, folder / name, plan.graph_engines, copies)
        _write_python_model(scratch / TEXT_TO_IMAGE)
    plan.loras.write(scratch, copies)  # Before the copy, since this may refuse a LoRA.
    copies.write(scratch, repository)
    if backend == "onnxruntime":
        _write_graph(plan, transformer)


def _write_python_model(folder: Path) -> None:
    (folder / "model.py").write_text(_MODEL_PY.format(folder.name))
    # A file, so that no bytecode can be written: Triton would take that for a change, and load the model twice.
    (folder / "__pycache__").touch()


def _write_bundle(source: bundle.Bundle, folder: Path, chosen: Mapping[Path, Engine], copies: Copies) -> None:
    """Write what `load` reads of a bundle. `chosen` has the engine to keep for each graph, by the graph's folder."""
    for graph in source.graphs():
        target = folder / graph.path.relative_to(source.path)
        target.mkdir(parents=True, exist_ok=True)
        (target / bundle.MANIFEST).write_text(_without_paths(graph.manifest).to_json())
        _ = graph.shared_model  # This refuses a damaged graph.
        copies.sources[target / bundle.GRAPH] = graph.path / bundle.GRAPH
        copies.add_weights(target, graph)
        for file in graph.kernel_files():
            copies.add(target / file.relative_to(graph.path), file, graph)
        if engine := chosen.get(graph.path):
            copies.add_engine(target / engine.path.name, engine.path, graph)
            copies.sources[engines.record_of(target / engine.path.name)] = engines.record_of(engine.path)
    if (record := source.manifest.source.component) and record.weights:
        file = source.path / bundle.PYTORCH_WEIGHTS

        def check(digest: str) -> None:
            if digest != record.weights:
                raise InputError(f"{file} has changed since the export. Copy the bundle again, or export it again.")

        copies.add(folder / file.name, file, source, check)


def _write_pipeline(pipeline: PipelineFiles, folder: Path, copies: Copies) -> None:
    """Write the pipeline's text files, and add its other files to `copies`."""
    for name in pipeline.files:
        if (text := pipeline.text(name)) is None:
            copies.sources[folder / name] = pipeline.path(name)
        else:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text)


def _without_paths(manifest: Manifest) -> Manifest:
    """A server never reads a bundle's sources, so a repository keeps only their names."""
    source = manifest.source
    if source.path is None:
        return manifest
    names: dict[str, object] = {
        "path": Path(source.path).name,
        "loras": [lora.model_copy(update={"path": Path(lora.path).name}) for lora in source.loras],
        "ip_adapters": [Path(path).name for path in source.ip_adapters],
        "config": without_local_paths(source.config),
        "given_config": without_local_paths(source.given_config),
    }
    if source.pipeline and source.pipeline.path:
        names["pipeline"] = source.pipeline.model_copy(update={"path": Path(source.pipeline.path).name})
    return manifest.model_copy(update={"source": source.model_copy(update=names)})


def _write_graph(plan: Plan, folder: Path) -> None:
    """Write the graph for the ONNX Runtime backend, and its kernels beside the op library, which looks there."""
    model = plan.model.clone()
    deployment = plan.deployment
    if not plan.bundle.manifest.options.portable:
        stored = sorted({file.parent.name for file in plan.bundle.kernel_files()})
        archs = plan.archs or stored or default_archs()
        with progress.task("Compiling kernels", len(archs)) as advance:
            for arch in archs:
                cuda_kernels.store(model.graph, folder / bundle.KERNELS, arch)
                advance(1)
        log.info("Its kernels run on %s; --arch chooses others.", ", ".join(archs))
    if deployment.sent_as_fp32:
        _use_fp32_io(model.graph)
        log.info("Its bf16 inputs and output travel as fp32, since that backend takes no bf16. It computes in bf16.")
    ir.save(model, folder / bundle.GRAPH)


def _use_fp32_io(graph: ir.Graph) -> None:
    """Make the graph take and give fp32 where it had bf16, under the same names."""

    def renamed(value: ir.Value) -> ir.Value:
        fp32 = ir.val(str(value.name), ir.DataType.FLOAT, value.shape)
        value.name = f"{fp32.name}/bf16"
        return fp32

    for index, value in enumerate(list(graph.inputs)):
        if value.dtype == ir.DataType.BFLOAT16:
            graph.inputs[index] = fp32 = renamed(value)
            bf16 = ir.val(f"{value.name}/rounded", value.dtype, value.shape)
            value.replace_all_uses_with(bf16)
            cast = ir.node("Cast", [fp32], {"to": value.dtype}, outputs=[bf16], name=f"{fp32.name}/cast")
            graph.insert_before(graph[0], cast)
    for index, value in enumerate(list(graph.outputs)):
        if value.dtype == ir.DataType.BFLOAT16:
            graph.outputs[index] = fp32 = renamed(value)
            graph.append(ir.node("Cast", [value], {"to": ir.DataType.FLOAT}, outputs=[fp32], name=f"{fp32.name}/cast"))
