"""The images that a client sends to be edited. Their limits are checked on the headers, before any pixel is decoded."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageOps

from trt_attn.serving.refusals import FieldError
from trt_attn.sizes import Size

MAX_BYTES, MAX_PIXELS, MAX_IMAGES = 50 * 2**20, 50_000_000, 16  # totals for one request
REFERENCE = "input_reference"  # the field with the image that a video starts from
_MAX_ASPECT = 8
_FORMATS = ("PNG", "JPEG", "WEBP")
_SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations


class Upload:
    def __init__(self, field: str, content: bytes) -> None:
        """Reads the header. Raises FieldError, as do the methods, if the file is not an image or is damaged."""
        self.field, self.content = field, content
        with self._opened() as image:
            exif = Image.Exif()
            exif.load(image.info.get("exif", b""))  # `getexif` would decode a whole PNG.
            self._orientation = exif.get(ExifTags.Base.Orientation, 1)
            self.size = Size(*(image.size[::-1] if self._orientation in _SIDEWAYS else image.size))  # as it is shown
            self.has_alpha: bool = image.has_transparency_data

    def check_pixels(self) -> None:
        """Decodes the file, with no further copy of its pixels."""
        with self._opened() as image:
            image.load()

    def colours(self) -> Image.Image:
        """The image in RGB, over white. Dropping the alpha would show whatever the transparent pixels hold."""
        if not self.has_alpha:
            return self._decoded("RGB")
        image = self._decoded("RGBA")
        white = Image.new("RGB", image.size, "white")
        white.paste(image, mask=image)
        return white

    def transparent_part(self) -> Image.Image:
        """The transparent part as a diffusers mask: white where the pipeline is to paint."""
        mask = ImageOps.invert(self._decoded("RGBA").getchannel("A"))
        if np.asarray(mask).max() < 128:
            raise FieldError("mask", f"{self.field} has no transparent part. Make the part to repaint transparent.")
        return mask

    def _decoded(self, mode: str) -> Image.Image:
        with self._opened() as stored:
            stored.load()
            image = stored if self._orientation == 1 else ImageOps.exif_transpose(stored)
            if image.mode.startswith("I"):  # `convert` would clip 16-bit grey.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return image if image.mode == mode else image.convert(mode)

    @contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        try:
            with Image.open(io.BytesIO(self.content), formats=_FORMATS) as image:
                yield image
        except Image.UnidentifiedImageError as error:
            raise FieldError(self.field, f"{self.field} is not a PNG, JPEG or WebP file. Send one of those.") from error
        except Image.DecompressionBombError as error:
            raise FieldError(self.field, f"{self.field} has over {MAX_PIXELS:,} pixels. Scale it down.") from error
        except Exception as error:  # Pillow's readers share no base class.
            raise FieldError(self.field, f"{self.field} is damaged ({error}). Save it again.") from error


def open_uploads(
    images: Sequence[bytes], mask: bytes | None, shortest_side: int, field: str = "image"
) -> tuple[list[Upload], Upload | None]:
    """Read the headers of the images and the mask. Raises FieldError if one is damaged or breaks a limit."""
    if (total := sum(map(len, [*images, mask or b""]))) > MAX_BYTES:
        raise FieldError(field, f"The images have {total:,} bytes; the limit is {MAX_BYTES:,}.")
    opened = [Upload(field, content) for content in images]
    opened_mask = None if mask is None else Upload("mask", mask)
    if (pixels := sum(upload.size.width * upload.size.height for upload in opened)) > MAX_PIXELS:
        raise FieldError(field, f"The images have {pixels:,} pixels; scale them down to {MAX_PIXELS:,} in all.")
    for upload in opened:
        size = upload.size
        if min(size) < shortest_side or max(size) > _MAX_ASPECT * min(size):
            raise FieldError(
                field,
                f"{field} is {size}; use sides of {shortest_side} or more, in a ratio of at most {_MAX_ASPECT} to 1.",
            )
    if opened_mask and opened_mask.size != opened[0].size:
        raise FieldError("mask", f"mask is {opened_mask.size}, but image is {opened[0].size}. Give both one size.")
    return opened, opened_mask
