"""The files of a new version. They are copies: a link would tie the repository to the bundle, and making a hard link
changes a file's timestamp, which makes Triton reload the version that has it."""

import logging
from pathlib import Path

import onnx_ir as ir
from xxhash import xxh128

from trt_attn import progress, staging
from trt_attn.deployment.plan import Plan
from trt_attn.exporter.checkpoint.pipeline_files import PipelineFiles, without_local_paths
from trt_attn.formats import bundle, digests, engines, paths
from trt_attn.formats.manifest import Manifest
from trt_attn.formats.repository import BUNDLE, PIPELINE, PLUGIN_LIBRARY, TEXT_TO_IMAGE, TRANSFORMER
from trt_attn.plugins import tensorrt
from trt_attn.plugins.cuda.device import default_archs
from trt_attn.plugins.ort import cuda_kernels, library_path

log = logging.getLogger(__name__)

OP_LIBRARY = "libtrt_attn_ops.so"
# Repositories name these modules, so they must stay importable in every later release.
_MODEL_PY = "from trt_attn.serving.{} import TritonPythonModel  # noqa: F401\n"


def write(plan: Plan, scratch: Path) -> None:
    """Fill a folder for each model, except for its configuration and its deployment.json."""
    files = {Path(TRANSFORMER, name): source for name, source in _transformer_files(plan).items()}
    weights = plan.bundle.path / bundle.WEIGHTS
    engine = plan.engine.path if plan.engine else None
    unverified = plan.bundle.kernel_files() + ([] if plan.bundle.manifest.xxh128 else [weights])
    unverified += [engine] if engine and engines.read_record(engine).xxh128 is None else []
    for source in {*files.values()} & {*unverified}:  # The rest are parsed, or must match a digest.
        paths.check_link(source, plan.bundle.path)
    if plan.pipeline:
        files |= _write_pipeline_texts(plan.pipeline, scratch)
    if plan.deployment.backend == "tensorrt" and plan.engine and plan.engine.config.launcher == "library":
        files[Path(PLUGIN_LIBRARY)] = Path(tensorrt.library_path())
    plan.loras.write(scratch)  # Before the copy, since this may refuse a LoRA.
    copied = _copy(files, scratch)
    if weights in copied:
        plan.bundle.verify(bundle.WEIGHTS, copied[weights])
    if engine:
        engines.verify(engine, copied[engine])
    for model in (TRANSFORMER, TEXT_TO_IMAGE) if plan.pipeline else (TRANSFORMER,):
        (scratch / model).mkdir(exist_ok=True)
        if model == TEXT_TO_IMAGE or plan.deployment.backend == "python":
            source_file = "module" if plan.deployment.module_outputs else model
            (scratch / model / "model.py").write_text(_MODEL_PY.format(source_file))
            # A file, so that no bytecode can be written: Triton would take that for a change, and load the model twice.
            (scratch / model / "__pycache__").touch()
    if plan.deployment.backend == "python":
        (scratch / TRANSFORMER / BUNDLE / bundle.MANIFEST).write_text(_without_paths(plan.bundle.manifest).to_json())
    if plan.deployment.backend == "onnxruntime":
        _write_graph(plan, scratch / TRANSFORMER)


def _write_pipeline_texts(pipeline: PipelineFiles, scratch: Path) -> dict[Path, Path]:
    """Write the pipeline's text files. Returns its other files, still to be copied, as sources by destination."""
    others = {}
    for name in pipeline.files:
        place = Path(TEXT_TO_IMAGE, PIPELINE, name)
        if (text := pipeline.text(name)) is None:
            others[place] = pipeline.folder / name
        else:
            (scratch / place).parent.mkdir(parents=True, exist_ok=True)
            (scratch / place).write_bytes(text)
    return others


def _without_paths(manifest: Manifest) -> Manifest:
    """A server never reads a bundle's sources, so a repository keeps only their names."""
    source = manifest.source
    if source.path is None:
        return manifest
    names = {
        "path": Path(source.path).name,
        "loras": [lora.model_copy(update={"path": Path(lora.path).name}) for lora in source.loras],
        "ip_adapters": [Path(path).name for path in source.ip_adapters],
        "config": without_local_paths(source.config),
        "given_config": without_local_paths(source.given_config),
    }
    return manifest.model_copy(update={"source": source.model_copy(update=names)})


def _transformer_files(plan: Plan) -> dict[Path, Path]:
    source = plan.bundle.path
    engine_files = [plan.engine.path, engines.record_of(plan.engine.path)] if plan.engine else []
    if plan.deployment.backend == "tensorrt":
        return {Path("model.plan"): engine_files[0]}
    if plan.deployment.backend == "onnxruntime":
        library = {} if plan.bundle.manifest.options.portable else {Path(OP_LIBRARY): Path(library_path())}
        return {Path(bundle.WEIGHTS): source / bundle.WEIGHTS} | library
    files = [source / bundle.GRAPH, source / bundle.WEIGHTS, *engine_files, *plan.bundle.kernel_files()]
    return {BUNDLE / file.relative_to(source): file for file in files}


def _copy(files: dict[Path, Path], scratch: Path) -> dict[Path, str]:
    """Copy `files`, which maps destinations to sources. Returns the digest of what was read from each source."""
    total = sum(source.stat().st_size for source in files.values())
    source_digests = {}
    staging.check_space(scratch, total, "This version", "Remove old versions")
    with progress.task("Copying the model", total) as advance:
        for name, source in files.items():
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            hasher = xxh128()
            with (scratch / name).open("wb") as copy:
                for chunk in digests.chunks(source):
                    hasher.update(chunk)
                    advance(copy.write(chunk))
            source_digests[source] = hasher.hexdigest()
    return source_digests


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
