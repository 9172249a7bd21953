"""The command line. Each command calls the function of the same name in `trt_attn`."""

import logging
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

import trt_attn
from trt_attn import progress
from trt_attn.errors import explaining_os_errors

app = typer.Typer(
    help="FLUX from PyTorch to TensorRT and ONNX Runtime. Add --debug to any command for logs and tracebacks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
out, err = Console(highlight=False), Console(stderr=True, highlight=False)

BundleFolder = Annotated[Path, typer.Argument(metavar="DIR", help="A bundle.")]
Repository = Annotated[Path, typer.Argument(metavar="REPO", help="A repository from deploy.")]
Output = Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="A new or empty folder, or a bundle.")]


def _option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text)


# Options of export that other commands share.
ComponentsOption = Annotated[
    list[str] | None, _option("all|NAME,...", "Add the pipeline's other models, such as text_encoder or vae.")
]
DtypeOption = Annotated[str | None, _option("bf16|fp16|fp32", "By default, the checkpoint's.")]
PrecisionOption = Annotated[
    list[str] | None,
    _option("[BLOCKS=]P", "The floor for attention: fp32, the dtype (default), int8 or fp8. May be repeated."),
]
DeterministicOption = Annotated[bool, typer.Option("--deterministic", help="Pin the fused ops' bits.")]
LoraOption = Annotated[list[str] | None, _option("FILE[:SCALE]", "Merge a LoRA. May be repeated.")]
VariantOption = Annotated[str | None, _option("NAME", "Which of a folder's weights to take, such as fp16.")]
QuantizeOption = Annotated[
    list[str] | None, _option("[LAYERS=]F", "For linear layers: fp8, int8, nvfp4 or none. May be repeated.")
]
CalibrationOption = Annotated[
    list[Path] | None, _option("CAPTURE", "Measure constant activation scales on this. May be repeated.")
]
SparsityOption = Annotated[
    float | None, _option("T", "Skip about this share of attention's blocks, after the first steps; 0 for none.")
]
ConfigOption = Annotated[Path | None, _option("FILE", "JSON with the model's settings that shapes cannot show.")]


def _show_version(wanted: bool) -> None:
    if wanted:
        out.print(f"trt-attn {trt_attn.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def demo(output: Output = Path("demo-bundle")) -> None:
    """Run every step on a tiny trained FLUX, draw with it, and tune it. Needs no GPU and no download."""
    from trt_attn.tools.demo import draw_pictures, next_commands, time_step, tune_steps

    out.print(report := trt_attn.demo(output))
    if not report.passed:
        raise typer.Exit(1)
    out.print()
    out.print(time_step(output))
    out.print(Text(f"\n{next_commands(output)}\n"), soft_wrap=True)
    out.print(draw_pictures(output))
    out.print()
    _conclude(tune_steps(output))


@app.command()
def export(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A diffusers folder, .safetensors file or Hub id.")],
    output: Output,
    components: ComponentsOption = None,
    dtype: DtypeOption = None,
    precision: PrecisionOption = None,
    deterministic: DeterministicOption = False,
    portable: Annotated[bool, typer.Option("--portable", help="Lower the fused ops to standard ONNX.")] = False,
    sparse_attention: Annotated[
        bool, typer.Option("--sparse-attention", help="Add an input for --sparsity to self-attention.")
    ] = False,
    lora: LoraOption = None,
    variant: VariantOption = None,
    controlnet: Annotated[str | None, _option("N,M[,repeat]", "Add inputs for a ControlNet's residuals.")] = None,
    config: ConfigOption = None,
    ip_adapter: Annotated[list[Path] | None, _option("FILE", "Add an IP-Adapter to FLUX.1. May be repeated.")] = None,
    max_lora_rank: Annotated[int | None, _option("N", "Add inputs for swapping LoRAs of up to that rank.")] = None,
    quantize: QuantizeOption = None,
    calibration: CalibrationOption = None,
    pipeline: Annotated[
        str | None, _option("SOURCE", "The pipeline of a single file or a lone model: a folder or Hub id.")
    ] = None,
    pipeline_arguments: Annotated[
        list[str] | None, _option("JSON", "Also serve the pipeline's call with these keywords. May be repeated.")
    ] = None,
    more_examples: Annotated[
        list[Path] | None, _option("CAPTURE", "Also serve the transformer's calls in this. May be repeated.")
    ] = None,
) -> None:
    """Write a checkpoint as a bundle: an ONNX graph with fused attention, its weights and a manifest."""
    trt_attn.export(
        source,
        output,
        dtype=dtype,
        precision=precision,
        deterministic=deterministic,
        portable=portable,
        sparse_attention=sparse_attention,
        lora=lora,
        variant=variant,
        controlnet=controlnet,
        config=config,
        ip_adapter=ip_adapter,
        max_lora_rank=max_lora_rank,
        quantize=quantize,
        calibration=calibration,
        components=components,
        pipeline=pipeline,
        pipeline_arguments=pipeline_arguments,
        more_examples=more_examples,
    )


@app.command()
def build(
    bundle: BundleFolder,
    size: Annotated[str | None, _option("WxH[..WxH]", "Sizes in pixels; for images, 512..2048 by default.")] = None,
    batch: Annotated[
        str | None, _option("N[..N]", "Batch sizes; by default 1..4, or 1..2 for the largest models.")
    ] = None,
    text_tokens: Annotated[str | None, _option("N[..N]", "Prompt lengths; by default 1..512.")] = None,
    attention: Annotated[
        str,
        _option(
            "auto|plugin|native|stock", "The fastest as timed here; our kernels; TensorRT's attention; no plugins."
        ),
    ] = "auto",
    launcher: Annotated[
        str,
        _option("auto|library|aot|cupy", "What launches our kernels: by default the C++ library, if it proves itself."),
    ] = "auto",
    frames: Annotated[
        str | None, _option("N[..N]", "A video model's frame counts; by default up to its usual.")
    ] = None,
    weight_streaming: Annotated[
        bool, typer.Option("--weight-streaming", help="Let the engine keep weights in host memory.")
    ] = False,
    step_cache: Annotated[
        bool, typer.Option("--step-cache", help="Build it in the three parts that step caching needs.")
    ] = False,
    arch: Annotated[
        list[str] | None, _option("sm_XY", "Build with TensorRT-RTX for this GPU. May be repeated.")
    ] = None,
    range: Annotated[
        list[str] | None, _option("NAME=LOW..HIGH", "For any dynamic dimension of the graph. May be repeated.")
    ] = None,
) -> None:
    """Build a TensorRT engine into a bundle."""
    trt_attn.build(
        bundle,
        size=size,
        batch=batch,
        text_tokens=text_tokens,
        attention=attention,
        launcher=launcher,
        frames=frames,
        weight_streaming=weight_streaming,
        step_cache=step_cache,
        arch=arch,
        range=range,
    )


@app.command()
def compare(
    bundle: BundleFolder,
    backend: Annotated[str | None, _option("NAME", "ort-cpu, ort-cuda or tensorrt (default, if it can run).")] = None,
    size: Annotated[str | None, _option("WxH", "By default 256x256, or the nearest that the engine covers.")] = None,
    batch: Annotated[int | None, _option("N", "By default 1.")] = None,
    layers: Annotated[
        list[str] | None, _option("PATTERN", "Check only these, like 'single_*'. May be repeated.")
    ] = None,
    tolerance: Annotated[
        list[str] | None,
        _option("[LAYERS=]T", "A multiple of PyTorch's own error, like 5x, or a relative error. May be repeated."),
    ] = None,
    inputs: Annotated[Path | None, _option("FILE", "Replay what trt_attn.capture saved from a pipeline.")] = None,
    seed: Annotated[int, _option("N", "Seeds the inputs and the images.")] = 0,
    source: Annotated[str | None, _option("SOURCE", "The checkpoint, if it has moved.", "--source")] = None,
    lora: Annotated[list[str] | None, _option("FILE[:SCALE]", "The bundle's LoRAs, if they have moved.")] = None,
    json: Annotated[Path | None, _option("FILE", "Write the report as JSON.")] = None,
    html: Annotated[Path | None, _option("FILE", "Write the report as one page, with plots.")] = None,
    save_inputs: Annotated[Path | None, _option("FILE", "Write the inputs for polygraphy run.")] = None,
    save_outputs: Annotated[Path | None, _option("FILE", "Write PyTorch's output for polygraphy run.")] = None,
    prompt: Annotated[list[str] | None, _option("TEXT", "Also compare the pipeline's images. May be repeated.")] = None,
    prompts: Annotated[Path | None, _option("FILE", "More prompts, one a line.")] = None,
    forecast: Annotated[float | None, _option("RATIO", "For --prompt: compute one step in RATIO; 1 for all.")] = None,
    steps: Annotated[int | None, _option("N", "For --prompt; by default the model's own.")] = None,
    frames: Annotated[int | None, _option("N", "For --prompt: a video's length; by default a short one.")] = None,
    cache_threshold: Annotated[float | None, _option("T", "For --prompt: cache steps on the bundle's side.")] = None,
    min_psnr: Annotated[float | None, _option("DB", "For --prompt: fail if an image's PSNR is lower.")] = None,
    pipeline: Annotated[Path | None, _option("FOLDER", "The text encoders and VAE; by default the source's.")] = None,
    sparsity: SparsityOption = None,
) -> None:
    """Check every fused op and every block, and any prompt's image, against diffusers. Exits with 1 on a mismatch."""
    report = trt_attn.compare(
        bundle,
        backend=backend,
        size=size,
        batch=batch,
        layers=layers or None,
        tolerance=tolerance,
        inputs=inputs,
        seed=seed,
        source=source,
        lora=lora,
        json=json,
        html=html,
        save_inputs=save_inputs,
        save_outputs=save_outputs,
        prompt=prompt,
        prompts=prompts,
        forecast=forecast,
        sparsity=sparsity,
        steps=steps,
        cache_threshold=cache_threshold,
        min_psnr=min_psnr,
        pipeline=pipeline,
        frames=frames,
    )
    _conclude(report)


@app.command()
def tune(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A diffusers folder, .safetensors file or Hub id.")],
    output: Output,
    min_psnr: Annotated[float, _option("DB", "The lowest PSNR that an image may have against PyTorch's.")],
    prompts: Annotated[Path | None, _option("FILE", "Your prompts, one a line; by default eight general ones.")] = None,
    size: Annotated[str | None, _option("WxH", "By default 1024x1024; on the CPU 256x256.")] = None,
    steps: Annotated[int | None, _option("N", "By default the model's own.")] = None,
    arch: Annotated[str | None, _option("sm_XY|cpu", "What to tune for; by default this machine.")] = None,
    html: Annotated[Path | None, _option("FILE", "Write the report as one page, with every candidate's image.")] = None,
    dtype: DtypeOption = None,
    lora: LoraOption = None,
    variant: VariantOption = None,
    pipeline: Annotated[Path | None, _option("FOLDER", "The text encoders and VAE; by default the source's.")] = None,
    sparse_attention: Annotated[
        bool | None, typer.Option(help="Try sparse attention; by default where it can be built.", show_default=False)
    ] = None,
) -> None:
    """Export the fastest bundle, with its way to skip steps, within a quality budget. Exits with 1 if there is none."""
    report = trt_attn.tune(
        source,
        output,
        min_psnr=min_psnr,
        prompts=prompts,
        size=size,
        steps=steps,
        arch=arch,
        html=html,
        dtype=dtype,
        lora=lora,
        variant=variant,
        pipeline=pipeline,
        sparse_attention=sparse_attention,
    )
    _conclude(report)


@app.command()
def deploy(
    bundle: BundleFolder,
    output: Annotated[Path, _option("REPO", "A new or empty folder, or a repository to add to.", "-o", "--output")],
    backend: Annotated[
        str | None, _option("NAME", "python (default, with a pipeline), tensorrt or onnxruntime.")
    ] = None,
    instances: Annotated[int | None, _option("N", "Copies of each model, on each GPU; by default 1.")] = None,
    size: Annotated[str | None, _option("WxH[..WxH]", "Image sizes to accept; by default the engine's.")] = None,
    batch: Annotated[str | None, _option("N[..N]", "Batch sizes to accept.")] = None,
    text_tokens: Annotated[str | None, _option("N[..N]", "Prompt lengths to accept.")] = None,
    frames: Annotated[str | None, _option("N[..N]", "A video model's frame counts to accept.")] = None,
    max_steps: Annotated[int | None, _option("N", "The most steps for one image; by default 100.")] = None,
    pipeline: Annotated[Path | None, _option("FOLDER", "The text encoders and VAE; by default the source's.")] = None,
    transformer_only: Annotated[
        bool, typer.Option("--transformer-only", help="Keep the served pipeline, or add none.")
    ] = False,
    runtime: Annotated[str | None, _option("NAME", "For python: tensorrt, ort-cuda, ort-cpu or auto.")] = None,
    cuda_graph: Annotated[
        bool | None, typer.Option(help="For python: replay a CUDA graph.", show_default=False)
    ] = None,
    arch: Annotated[list[str] | None, _option("sm_XY", "For onnxruntime: a GPU to compile for. May repeat.")] = None,
    cache_threshold: Annotated[
        float | None, _option("T", "Let text_to_image skip steps whose first block changes less; 0 for none.")
    ] = None,
    forecast: Annotated[
        float | None, _option("RATIO", "Let text_to_image compute one step in RATIO; 1 for all.")
    ] = None,
    lora: Annotated[
        list[str] | None, _option("NAME=FILE", "Add a LoRA for requests to choose; none removes all. May repeat.")
    ] = None,
    remove_lora: Annotated[list[str] | None, _option("NAME", "Stop serving this LoRA. May repeat.")] = None,
    max_queue: Annotated[int | None, _option("N", "The most requests that may wait; for images 64 by default.")] = None,
    steps: Annotated[int | None, _option("N", "For a request that names none; by default the model's own.")] = None,
    guidance: Annotated[float | None, _option("G", "For a request that names none; by default the model's.")] = None,
    max_sequence_length: Annotated[
        int | None, _option("N", "Pad prompts to this and not the pipeline's length, which changes images.")
    ] = None,
    sparsity: SparsityOption = None,
) -> None:
    """Write a model repository for Triton Inference Server, or add a version that keeps its options."""
    trt_attn.deploy(
        bundle,
        output,
        backend=backend,
        instances=instances,
        size=size,
        batch=batch,
        text_tokens=text_tokens,
        frames=frames,
        max_steps=max_steps,
        pipeline=pipeline,
        transformer_only=transformer_only,
        runtime=runtime,
        cuda_graph=cuda_graph,
        arch=arch,
        cache_threshold=cache_threshold,
        forecast=forecast,
        sparsity=sparsity,
        lora=lora or None,
        remove_lora=remove_lora or None,
        max_queue=max_queue,
        steps=steps,
        guidance=guidance,
        max_sequence_length=max_sequence_length,
    )


@app.command()
def rollback(
    repository: Repository,
    to: Annotated[int | None, _option("VERSION", "By default, the one that the current version replaced.")] = None,
) -> None:
    """Serve an earlier version again, also under a running server. Nothing is deleted."""
    trt_attn.rollback(repository, to=to)


@app.command()
def prune(repository: Repository, keep: Annotated[int, _option("N", "How many of the newest versions stay.")]) -> None:
    """Delete old versions, but never the served one, the one before it, or one that a server has loaded."""
    trt_attn.prune(repository, keep=keep)


@app.command()
def serve(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A diffusers folder, Hub id, bundle or repository.")],
    host: Annotated[str, _option("ADDRESS", "Where to listen; 0.0.0.0 is every interface.")] = "127.0.0.1",
    http_port: Annotated[int, _option("N", "0 takes any free port.")] = 8000,
    grpc_port: Annotated[int, _option("N", "0 takes any free port.")] = 8001,
    metrics_port: Annotated[int, _option("N", "0 takes any free port.")] = 8002,
    api_port: Annotated[int | None, _option("N", "For the OpenAI images API; by default 8003, if it is free.")] = None,
    no_auth: Annotated[bool, typer.Option("--no-auth", help="Listen beyond this machine without an API key.")] = False,
    model_name: Annotated[str | None, _option("NAME", "A further name for requests to give as the model.")] = None,
    video_folder: Annotated[Path | None, _option("FOLDER", "For videos; by default in ~/.local/state.")] = None,
    video_hours: Annotated[float, _option("N", "How long a finished video is kept.")] = 24,
    video_gib: Annotated[float, _option("N", "The most that finished videos take, in GiB.")] = 10,
    pipeline: Annotated[Path | None, _option("FOLDER", "The text encoders and VAE; by default the source's.")] = None,
    size: Annotated[str | None, _option("WxH[..WxH]", "Sizes to build for and to accept.")] = None,
    batch: Annotated[str | None, _option("N[..N]", "Batch sizes to build for; by default 1..2.")] = None,
    frames: Annotated[str | None, _option("N[..N]", "A video model's frame counts.")] = None,
    components: ComponentsOption = None,
    dtype: DtypeOption = None,
    precision: PrecisionOption = None,
    deterministic: DeterministicOption = False,
    lora: LoraOption = None,
    variant: VariantOption = None,
    quantize: QuantizeOption = None,
    calibration: CalibrationOption = None,
    config: ConfigOption = None,
    sparsity: SparsityOption = None,
) -> None:
    """Answer the OpenAI API from a model, until Ctrl-C or SIGTERM. It is exported, built and deployed as needed."""
    with trt_attn.serve(
        model,
        host=host,
        http_port=http_port,
        grpc_port=grpc_port,
        metrics_port=metrics_port,
        api_port=api_port,
        no_auth=no_auth,
        model_name=model_name,
        video_folder=video_folder,
        video_hours=video_hours,
        video_gib=video_gib,
        pipeline=pipeline,
        size=size,
        batch=batch,
        frames=frames,
        sparsity=sparsity,
        components=components,
        dtype=dtype,
        precision=precision,
        deterministic=deterministic,
        lora=lora,
        variant=variant,
        quantize=quantize,
        calibration=calibration,
        config=config,
    ) as server:
        try:
            server.wait()
        except KeyboardInterrupt:
            out.print("Finishing the requests under way. Ctrl-C again stops at once.")


@app.command()
def bench(
    bundle: Annotated[Path | None, typer.Argument(metavar="[DIR]", help="A bundle.")] = None,
    size: Annotated[str | None, _option("WxH", "By default the engine's, or 1024x1024; on the CPU 256x256.")] = None,
    device: Annotated[str | None, _option("cpu|cuda", "By default the GPU, if there is one.")] = None,
    tokens: Annotated[list[int] | None, _option("N", "With no DIR: a sequence length. May be repeated.")] = None,
    json: Annotated[Path | None, _option("FILE", "Also write the results here.")] = None,
    forecast: Annotated[float | None, _option("RATIO", "Also time steps of which one in RATIO is computed.")] = None,
    sparsity: SparsityOption = None,
) -> None:
    """Time a bundle's step on each backend, beside diffusers. With no DIR, time the fused ops beside their peers."""
    out.print(
        trt_attn.bench(bundle, size=size, device=device, tokens=tokens, json=json, forecast=forecast, sparsity=sparsity)
    )


@app.command()
def kernels(
    arch: Annotated[
        list[str] | None, _option("sm_XY", "May be repeated. By default this GPU's, or all common ones.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
    dump: Annotated[Path | None, _option("FOLDER", "Write each variant's PTX and cubin here.")] = None,
    bundle: Annotated[Path | None, _option("DIR", "Take this bundle's, and store them in it for ONNX Runtime.")] = None,
) -> None:
    """List the CUDA kernels' registers, shared memory, spills and occupancy. Needs no GPU."""
    if json:
        logging.getLogger("trt_attn").handlers = [_Messages(err)]
    report = trt_attn.kernels(arch=arch, dump=dump, bundle=bundle)
    typer.echo(report.to_json()) if json else out.print(report)


@app.command()
def doctor() -> None:
    """Show versions and usable backends, and check that each gives right answers. Exits with 1 if one does not."""
    _conclude(trt_attn.doctor())


def _conclude(report: Any) -> None:
    out.print(report)
    raise typer.Exit(0 if report.passed else 1)


class _Messages(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self.console = console

    def emit(self, record: logging.LogRecord) -> None:
        self.console.print(
            Text(record.getMessage(), "yellow" if record.levelno >= logging.WARNING else ""), soft_wrap=True
        )


_running: list[str] = []


@contextmanager
def _bar(description: str, total: float | None) -> Iterator[progress.Advance]:
    """A bar for the outermost task. A log file gets one line when it starts."""
    _running.append(description)
    try:
        if len(_running) > 1 or not err.is_terminal:
            if len(_running) == 1:
                err.print(Text(f"{description}...", "dim"))
            yield lambda amount: None
            return
        columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
        with Progress(*columns, console=err, transient=True, redirect_stdout=out.is_terminal) as bars:
            task = bars.add_task(description, total=total)
            yield lambda amount: bars.advance(task, amount)
    finally:
        _running.pop()


def main() -> None:
    debug = "--debug" in sys.argv[1:]
    logger = logging.getLogger("trt_attn")
    logger.handlers, logger.propagate = [_Messages(out)], False
    logger.setLevel(logging.DEBUG if debug else logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up as for Ctrl-C.
    try:
        with progress.shown_on(_bar), explaining_os_errors():
            app([argument for argument in sys.argv[1:] if argument != "--debug"], prog_name="trt-attn")
    except Exception as error:
        if debug:
            traceback.print_exc()
        expected = isinstance(error, trt_attn.TrtAttnError | OSError)
        message = str(error) if expected else f"{type(error).__name__}: {error} (run with --debug for the traceback)"
        err.print(Text.assemble(("Error: ", "bold red"), message), soft_wrap=True)
        sys.exit(2)
