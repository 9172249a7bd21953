"""What `text_to_image` does with images to edit, beside each pipeline's own behaviour, without a server."""

import io
from functools import cache

import diffusers
import numpy as np
import pytest
import torch
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from tests.exporter.models import CASES, seeded
from tests.runtime.pipelines import flux3_pipeline, pipeline
from tests.seeded_models import letter_tokenizer
from tests.serving.client import png_of
from trt_attn import TrtAttnError
from trt_attn.backends.limits import Limits
from trt_attn.families.pipelines import load_without_weights
from trt_attn.serving import spool
from trt_attn.serving.encoding import encode
from trt_attn.serving.image_generator import ImageGenerator, with_pixels
from trt_attn.serving.uploads import Upload
from trt_attn.sizes import Size

pytestmark = pytest.mark.slow


RANGES = {"image_tokens": (1, 40_000), "text_tokens": (1, 2048)}


class Reached(Exception):
    pass


class WithoutVideo(transformers.Qwen2VLProcessor):
    """Its video processor would need torchvision."""

    def check_argument_for_proper_class(self, *_):
        pass


def qwen_edit(kind):
    parts, tokenizer = pipeline("qwen").components, letter_tokenizer(4096)
    marks = ("<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
    tokenizer.add_tokens([*marks], special_tokens=True)
    processor = WithoutVideo(transformers.Qwen2VLImageProcessorPil(max_pixels=12_845_056), tokenizer)
    return kind(**parts | {"tokenizer": tokenizer, "processor": processor})


@cache
def editor(name):
    if name.startswith("Qwen"):
        return qwen_edit(getattr(diffusers, name))
    if name == "guided flux3":
        return flux3_pipeline(seeded("flux3", **CASES["flux3"][1] | {"flow_map": False}))
    if name == "fill":
        parts = {key: x for key, x in pipeline("flux1").components.items() if x is not None}
        sizes = {"joint_attention_dim": 96, "pooled_projection_dim": 48, "in_channels": 384, "out_channels": 64}
        return diffusers.FluxFillPipeline(**parts | {"transformer": seeded("flux1", **sizes)})
    return diffusers.FluxKontextPipeline(**pipeline("flux1").components) if name == "kontext" else pipeline(name)


def generator_for(name, **ranges):
    limits, padded = Limits(RANGES | ranges, 16, "it", "Use"), ranges.get("text_tokens", (None, None))[1]
    return ImageGenerator(editor(name), limits, max_steps=2, max_sequence_length=padded)


def saved(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def noise(width, height, mode="RGB"):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)).convert(mode)


@pytest.mark.parametrize(
    "name", ["kontext", "flux2 dev", "flux3", "QwenImageEditPipeline", "QwenImageEditPlusPipeline"]
)
def test_the_tokens_that_images_will_add_are_known_beforehand(name, monkeypatch):
    generator, pipe, seen = generator_for(name), editor(name), {}
    editing = generator.traits.editing

    def encode_image(pixels):
        seen["size"] = Size(pixels.shape[-1], pixels.shape[-2])
        raise Reached

    def encode_text(input_ids, **_):
        seen["tokens"] = input_ids.shape[1] - pipe.prompt_template_encode_start_idx
        return transformers.modeling_outputs.BaseModelOutput(hidden_states=[torch.zeros(*input_ids.shape, 48)])

    monkeypatch.setattr(pipe.vae, "encode", encode_image)
    if editing.count_tokens:
        monkeypatch.setattr(pipe.text_encoder, "forward", encode_text)

    @settings(max_examples=4)
    @example((2600, 1900), 1)
    @example((1000, 1100), 2)
    @given(st.tuples(st.integers(130, 1000), st.integers(130, 1000)), st.integers(1, 2))
    def check(size, count):
        sizes = [Size(*size)] * min(count, editing.most_images)
        with pytest.raises(Reached):
            files = [saved(Image.new("1", size))] * len(sizes)
            generator.generate(*generator.arguments_for(b"a boat", 32, 32, guidance=1, images=files))
        assert seen["size"] == editing.references(sizes)[0]
        assert not editing.count_tokens or seen["tokens"] == editing.count_tokens(pipe, "a boat", sizes)

    generator.max_sequence_length = 512 if editing.count_tokens else 40
    pipe.system_message = "short"
    check()


def test_fill_paints_where_the_mask_is_transparent():
    generator, source = generator_for("fill", text_tokens=(1, 8)), noise(64, 48)
    (white := Image.new("L", source.size)).paste(255, (16, 0, 48, 20))
    (mask := Image.new("RGBA", source.size, "red")).paste((0, 0, 0, 0), (16, 0, 48, 20))
    call = {"width": 64, "height": 48, "num_inference_steps": 2, "max_sequence_length": 8}
    (expected,) = generator.pipe(
        "a", image=source, mask_image=white, generator=torch.Generator().manual_seed(1), **call
    )[0]
    png = png_of(generator, b"a", seed=1, images=[saved(source)], mask=saved(mask))
    assert Image.open(io.BytesIO(png)).tobytes() == expected.tobytes()
    assert with_pixels(generator.arguments_for(b"a", images=[saved(mask)])[0])["mask_image"] == white
    generator.warm_up(on_gpu=False)
    for fields, message in [
        ({}, "only edits images"),
        ({"images": [saved(source)]}, "image has no alpha channel"),
        ({"images": [saved(source)], "mask": saved(white)}, "mask has no alpha channel"),
        ({"images": [saved(source)], "mask": saved(source.convert("RGBA"))}, "no transparent part"),
        ({"images": [saved(source)], "mask": saved(mask.resize((48, 64)))}, "mask is 48x64, but image is 64x48"),
        ({"images": [saved(mask)], "negative_prompt": b"a"}, "takes no negative_prompt"),
    ]:
        with pytest.raises(TrtAttnError, match=message):
            with_pixels(generator.arguments_for(b"a", **fields)[0])


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("chroma", "ChromaImg2ImgPipeline"),
        ("chroma", "ChromaInpaintPipeline"),
        ("qwen", "QwenImageImg2ImgPipeline"),
        ("qwen", "QwenImageInpaintPipeline"),
        ("klein in fp16", "Flux2KleinInpaintPipeline"),
        ("kontext", "FluxKontextInpaintPipeline"),
    ],
)
def test_image_to_image_and_inpainting_equal_diffusers_pipelines(name, kind, monkeypatch):
    """tests/serving/test_clients.py has FLUX.1's."""
    for module in ("kontext", "kontext_inpaint"):
        sizes = f"diffusers.pipelines.flux.pipeline_flux_{module}.PREFERRED_KONTEXT_RESOLUTIONS"
        monkeypatch.setattr(sizes, [(96, 64), (64, 96)])
    generator, source = generator_for(name, text_tokens=(1, 400 if name == "qwen" else 16)), noise(96, 64)
    (white := Image.new("L", source.size)).paste(255, (16, 0, 48, 32))
    (mask := Image.new("RGBA", source.size, "red")).paste((0, 0, 0, 0), (16, 0, 48, 32))
    call = {"width": 96, "height": 64, "num_inference_steps": 2, "max_sequence_length": generator.max_sequence_length}
    call |= {"negative_prompt": " "} if name == "qwen" else {"max_area": 96 * 64} if name == "kontext" else {}
    call |= {"mask_image": white} if "Inpaint" in kind else {}
    theirs = getattr(diffusers, kind).from_pipe(generator.pipe, dtype=generator.pipe.transformer.dtype)
    (expected,) = theirs(prompt="a", image=source, strength=0.5, generator=torch.Generator().manual_seed(1), **call)[0]
    fields = {"images": [saved(source)], "mask": saved(mask) if "Inpaint" in kind else None, "strength": 0.5}
    assert generator.generate(*generator.arguments_for(b"a", seed=1, **fields)).tobytes() == expected.tobytes()
    for changes, message in [({"strength": 0.0}, "use 0.01 to 1"), ({"images": fields["images"] * 2}, "at most 1")]:
        with pytest.raises(TrtAttnError, match=message):
            generator.arguments_for(b"a", **fields | changes)


def test_a_pipeline_that_picks_the_size_to_repaint_at_takes_no_other(monkeypatch):
    def encode_image(pixels):
        raise Reached(f"{pixels.shape[-1]}x{pixels.shape[-2]}")

    generator, file = generator_for("QwenImageEditPipeline"), saved(Image.new("LA", (200, 100)))
    monkeypatch.setattr(generator.pipe.vae, "encode", encode_image)
    monkeypatch.setattr(generator.pipelines[-1], "encode_prompt", lambda **_: (torch.zeros(1, 1, 48), None))
    with pytest.raises(Reached, match="1440x736"):
        generator.generate(*generator.arguments_for(b"a", images=[file], mask=file))
    with pytest.raises(TrtAttnError, match="repaints this image at 1440x736"):
        generator.arguments_for(b"a", 1024, 512, images=[file], mask=file)
    with pytest.raises(TrtAttnError, match="takes no strength without a mask"):
        generator.arguments_for(b"a", images=[file], strength=0.5)
    with pytest.raises(TrtAttnError, match="Flux2Pipeline takes no mask"):
        generator_for("flux2 dev").arguments_for(b"a", images=[file], mask=file)


@pytest.mark.parametrize(("name", "size"), [("klein in fp16", (96, 64)), ("flux3", (100, 70))])
def test_each_image_counts_and_the_first_gives_the_size(name, size):
    generator, first = generator_for(name, text_tokens=(1, 16)), saved(noise(100, 70))
    others = ([], [saved(noise(64, 64))], [saved(noise(64, 64, "1"))])
    pngs = [png_of(generator, b"a", seed=1, steps=1, images=[first, *x]) for x in others]
    assert len({*pngs}) == 3 and Image.open(io.BytesIO(pngs[0])).size == size


@given(st.integers(64, 500), st.integers(64, 500), st.integers(12, 2000))
def test_the_size_that_is_left_out_fits_the_deployment(width, height, most):
    generator = generator_for("fill", image_tokens=(1, most))
    arguments, _ = generator.arguments_for(b"", images=[saved(Image.new("LA", (width, height)))])
    found = Size(arguments["width"], arguments["height"])
    assert found.tokens(16) <= most
    scale = max(found.width / width, found.height / height)
    assert abs(found.width - scale * width) <= 32 + 16 * width / height


def test_the_spool_keeps_the_files_order_and_gives_only_a_requests_own(tmp_path, monkeypatch):
    def read(name):
        return spool.read(spool.named({spool.UPLOADS: name}, spool.UPLOADS))

    monkeypatch.setenv(spool.FOLDER_VARIABLE, str(tmp_path))
    images = [bytes([index]) for index in range(12)]
    for mask in (None, b"mask"):
        with spool.subfolder(tmp_path) as folder:
            spool.write(folder, images, mask)
            assert read(folder.name) == (images, mask)
            for name in (str(folder), f"../{tmp_path.name}/{folder.name}", "*", "0" * 32, 7):
                with pytest.raises(TrtAttnError, match="for the OpenAI API alone"):
                    read(name)
            assert not spool.is_withdrawn({spool.UPLOADS: folder.name})
        assert spool.is_withdrawn({spool.UPLOADS: folder.name}) and not spool.is_withdrawn({})
    assert spool.named({}, spool.UPLOADS) is None and not any(tmp_path.iterdir())


def test_files_as_cameras_and_editors_save_them_give_the_same_pixels():
    grey = Image.linear_gradient("L").resize((64, 48))
    expected, deep = grey.convert("RGB"), Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    (turned := Image.Exif())[ExifTags.Base.Orientation] = 6
    sideways = expected.transpose(Image.Transpose.ROTATE_90)
    files = [saved(each) for each in (grey, deep, grey.convert("RGBA"), grey.convert("P"))]
    files += [saved(sideways, kind, exif=turned, quality=100) for kind in ("PNG", "JPEG", "WEBP")]
    files += [
        saved(expected.convert("CMYK"), "JPEG", quality=100),
        saved(expected, "JPEG", quality=100, progressive=True),
    ]
    for upload in (Upload("image", each) for each in files):
        assert upload.size == (64, 48)
        assert np.abs(np.asarray(upload.colours(), int) - np.asarray(expected)).max() <= 3
    assert Upload("image", saved(Image.new("RGBA", (1, 1), (255, 0, 0, 0)))).colours().getpixel((0, 0)) == (255,) * 3


@pytest.mark.parametrize("name", ["klein in fp16", "flux3", "chroma", "qwen", "fill"])
def test_a_pipeline_without_its_weights_checks_a_request_alike(name, tmp_path):
    whole = generator_for(name, text_tokens=(1, 400))
    whole.pipe.save_pretrained(str(tmp_path))
    pipe = load_without_weights(type(whole.pipe), tmp_path, whole.pipe.transformer)
    assert pipe.text_encoder is None and pipe.vae is None
    fields = {
        "prompt": b"a boat",
        "guidance": 1,
        "seed": 1,
        "images": [saved(Image.new("LA", (64, 64)))] * (name == "fill"),
    }
    found, expected = (each.arguments_for(**fields)[0] for each in (ImageGenerator(pipe, whole.limits, 2, 400), whole))
    assert found | {"image": 0, "mask_image": 0} == expected | {"image": 0, "mask_image": 0}


@pytest.mark.parametrize("name", ["chroma", "qwen", "guided flux3"])
def test_a_negative_prompt_counts_or_is_refused(name):
    generator = generator_for(name, text_tokens=(1, 400))
    pngs = {png_of(generator, b"a", 32, 16, 1, seed=1, negative_prompt=x) for x in (None, b"blur")}
    assert len(pngs) == 2
    with pytest.raises(TrtAttnError, match="negative_prompt needs guidance above 1"):
        generator.arguments_for(b"a", guidance=1, negative_prompt=b"blur")
    with pytest.raises(TrtAttnError, match="takes no true_cfg_scale"):
        generator.arguments_for(b"a", true_cfg_scale=2)


@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from([3, 4]), st.booleans())
def test_pillow_reads_every_pixel_of_a_png(height, width, channels, is_transposed):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, channels), np.uint8)
    pixels = np.asfortranarray(pixels) if is_transposed else pixels  # A pipeline's channels may come first in memory.
    assert np.array_equal(Image.open(io.BytesIO(encode(pixels, "png")), formats=["PNG"]), pixels)
