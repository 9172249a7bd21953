import base64
import io
import itertools
import re
import shlex
import sys
import tomllib
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from rich.console import Console
from safetensors.torch import load_file

import trt_attn
from tests.tools.shape_reader import read
from trt_attn import cli
from trt_attn.comparison import images
from trt_attn.deployment.wheel import WHEEL
from trt_attn.formats.bundle import Bundle
from trt_attn.tools import demo
from trt_attn.tools.demo import PIPELINE, pictures, shapes

pytestmark = pytest.mark.slow


PROMPTS = [f"a {colour} {shape}" for colour, shape in shapes.SUBJECTS]


def files_of(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def open_pipeline(folder):
    from diffusers import FluxPipeline

    pipe = FluxPipeline.from_pretrained(folder, dtype=torch.bfloat16)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def generate(pipe, prompts, text_tokens=16, steps=20):
    options = {"num_inference_steps": steps, "max_sequence_length": text_tokens}
    return pipe(prompts, height=64, width=64, generator=torch.Generator().manual_seed(0), **options).images


@pytest.fixture
def pipe(trained_pipeline):
    return open_pipeline(trained_pipeline)


def test_the_reader_names_what_pillow_draws_and_nothing_else():
    def drawn(*strokes):
        image = Image.new("RGB", (64, 64))
        for method, points, colour in strokes:
            getattr(ImageDraw.Draw(image), method)(points, fill=colour)
        return read(image)

    box = (10, 12, 50, 52)
    assert drawn(("ellipse", box, "red")) == "a red circle"
    assert drawn(("rectangle", box, "blue")) == "a blue square"
    assert drawn(("polygon", (30, 12, 50, 52, 10, 52), "yellow")) == "a yellow triangle"
    assert drawn(("rectangle", (24, 12, 36, 52), "white"), ("rectangle", (10, 26, 50, 38), "white")) == "a white cross"
    assert drawn() is None
    assert drawn(("ellipse", box, "cyan")) is None
    assert drawn(("ellipse", (4, 20, 60, 44), "red")) is None
    assert drawn(("polygon", (30, 52, 50, 12, 10, 12), "yellow")) is None
    assert drawn(("rectangle", box, "blue"), ("rectangle", (10, 12, 30, 52), "red")) is None
    assert read(np.random.default_rng(0).integers(160, size=(64, 64, 3))) is None


def test_the_training_images_show_their_subjects():
    torch.manual_seed(0)
    drawn = (shapes.draw(torch.arange(len(PROMPTS)).repeat(5)).permute(0, 2, 3, 1) + 1) * 127.5
    assert [read(image.numpy()) for image in drawn] == PROMPTS * 5


def test_the_model_draws_every_colour_and_shape(pipe):
    assert [read(image) for image in generate(pipe, PROMPTS)] == PROMPTS


def test_the_bundle_draws_with_the_default_padding_and_unknown_words(pipe, trained_bundle):
    pipe.transformer = trt_attn.load(trained_bundle, backend="ort-cpu")
    (image,) = generate(pipe, "Photo of a PURPLE triangle!", text_tokens=512, steps=10)
    assert read(image) == "a purple triangle"


def test_diffusers_first_block_cache_skips_steps_and_keeps_the_picture(pipe):
    from diffusers import FirstBlockCacheConfig

    full_steps = []
    pipe.transformer.single_transformer_blocks[-1].proj_out.register_forward_hook(lambda *_: full_steps.append(1))
    pipe.transformer.enable_cache(FirstBlockCacheConfig(threshold=0.2))
    assert read(generate(pipe, "a red circle")[0]) == "a red circle"
    assert 2 < len(full_steps) <= 15


def test_the_pipeline_is_small_and_all_of_it_is_package_data():
    files = files_of(PIPELINE)
    assert sum(map(len, files.values())) <= 8_000_000
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    patterns = project["tool"]["setuptools"]["package-data"]["trt_attn.tools.demo"]
    packaged = {file.relative_to(PIPELINE) for pattern in patterns for file in PIPELINE.parent.glob(pattern)}
    assert packaged == set(files)


def test_training_repeats_goes_on_after_a_stop_and_makes_the_shipped_architecture(tmp_path):
    from trt_attn.tools.demo import train

    steps = dict.fromkeys(train.STEPS, 1)
    train.train(tmp_path, steps)
    first = files_of(tmp_path)
    for part in ("text_encoder", "transformer"):
        next((tmp_path / part).glob("*.safetensors")).unlink()
    train.train(tmp_path, steps | {"vae": 2})
    assert files_of(tmp_path) == first
    assert set(first) == set(files_of(PIPELINE))
    for file in (name for name in first if name.suffix == ".safetensors"):
        made, shipped = (
            {name: (x.dtype, x.shape) for name, x in load_file(folder / file).items()}
            for folder in (tmp_path, PIPELINE)
        )
        assert made == shipped
    assert generate(open_pipeline(tmp_path), "a red circle", steps=1)[0].size == (64, 64)


@pytest.mark.parametrize("width", [20, 80, 200])
@pytest.mark.parametrize("colours", ["truecolor", None])
def test_the_terminal_shows_both_pictures_within_its_width(width, colours):
    left, right = Image.new("RGB", (128, 128), (255, 0, 0)), Image.new("RGB", (128, 128), shapes.BACKGROUND)
    console = Console(file=io.StringIO(), width=width, color_system=colours, no_color=False)
    shown = pictures.Pictures({"left": left, "right": right}, Path("demo.png"))
    lines = console.render_lines(shown, pad=False)
    rows = [text for line in lines if re.fullmatch(r"(▀+|#+) +(▀+|\.+) *", text := "".join(x.text for x in line))]
    side = min(64, width // 2 - 2)
    assert [[len(half) for half in row.split()] for row in rows] == [[side, side]] * (side // 2)
    if colours:
        inks = [tuple(each.style.color.triplet) for each in lines[1] if "▀" in each.text]
        assert (inks[0], inks[-1]) == ((255, 0, 0), shapes.BACKGROUND)


def test_the_command_ends_with_pictures_and_tuning_after_commands_that_work(
    tmp_path, monkeypatch, capsys, caplog, request
):
    """Building an engine is left to `make wheel-check`, which runs the whole command."""
    caplog.set_level("INFO", "trt_attn")
    monkeypatch.setattr(demo, "best_toolchain", lambda: None)
    monkeypatch.setattr(demo, "build", lambda *_, **__: None)
    monkeypatch.setattr(images, "TEXT_TOKENS", 16)
    monkeypatch.setattr(sys, "argv", ["trt-attn", "demo", "-o", str(folder := tmp_path / "my demo")])
    threads, drawn_on, grid = torch.get_num_threads(), [], pictures._grid
    monkeypatch.setattr(pictures, "_grid", lambda pipe: drawn_on.append(torch.get_num_threads()) or grid(pipe))
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(2)
    with pytest.raises(SystemExit) as stopped:
        cli.app()
    assert stopped.value.code == 0
    assert (drawn_on, torch.get_num_threads()) == ([1, 1], 2)
    printed = capsys.readouterr().out
    order = r"ms a step.*trt-attn serve.*PyTorch +trt-attn on .*Saved as.*Chose unquantised"
    assert re.search(order, printed, re.DOTALL)
    assert Bundle.open(folder / "demo-tuned").manifest.tuned.skipping.skips and (folder / "tune.html").exists()
    # Tuning resumes only if a second export of the same model has the same digest.
    assert Bundle.open(folder / "demo-tuned").digest() == Bundle.open(folder).digest()
    timings = printed[printed.index("ms a step") : printed.index("trt-attn compare")]
    assert bool(re.search(r"\d\.\d\dx", timings)) == torch.cuda.is_available()  # The CPU's rows differ in dtype.
    assert ("No speed is given for ort-cpu" in " ".join(timings.split())) != torch.cuda.is_available()
    assert "Requests may have size 64x64," in caplog.text + printed  # So a request with no size gets the model's.

    (command,) = re.findall(r"^  (\S*trt-attn compare .*)", printed, re.MULTILINE)
    torch.set_num_threads(threads)
    monkeypatch.setattr(sys, "argv", [*shlex.split(command), "--layers", "x_embedder"])
    with pytest.raises(SystemExit) as stopped:
        cli.app()
    assert stopped.value.code == 0
    pngs = re.findall(r'base64,([^"]+)', (folder / "report.html").read_text())
    assert [read(Image.open(io.BytesIO(base64.b64decode(png)))) for png in pngs[:2]] == ["a red circle"] * 2

    sheet = Image.open(folder / "demo.png")
    for left in (32, 448):
        corners = itertools.product((32, 224), (left, left + 192))
        assert tuple(read(sheet.crop((x, y, x + 192, y + 192))) for y, x in corners) == pictures.PROMPTS
    assert files_of(folder / "demo-checkpoint") == files_of(PIPELINE)
    with zipfile.ZipFile(folder / "demo-repository" / WHEEL) as wheel:
        for name, content in files_of(PIPELINE).items():
            assert wheel.read(f"trt_attn/tools/demo/pipeline/{name}") == content


@pytest.mark.parametrize(("on_path", "program"), [("ours", "trt-attn"), ("other", None), ("nowhere", None)])
def test_the_printed_commands_run_this_installation(tmp_path, monkeypatch, on_path, program):
    for name in ("ours", "other"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "trt-attn").touch(0o755)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "ours/python"))
    monkeypatch.setenv("PATH", str(tmp_path / on_path))
    last = demo.next_commands(Path("my demo")).splitlines()[-1]
    assert shlex.split(last) == [program or str(tmp_path / "ours/trt-attn"), "serve", "my demo/demo-repository"]
