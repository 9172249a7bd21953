"""From pixels to an image's file."""

import io

import av
import numpy as np
from PIL import Image


def encode(pixels: np.ndarray, format: str, quality: int = 100) -> bytes:
    """`pixels` are uint8 [height, width, 3 or 4]. `format` is png, or jpeg or webp, which take the `quality`."""
    if format == "png":
        return _png(pixels)
    image, file = Image.fromarray(pixels), io.BytesIO()
    if format == "jpeg" and image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    image.save(file, format, quality=quality)
    return file.getvalue()


def _png(pixels: np.ndarray) -> bytes:
    """Pillow tries every filter on every row, and so takes over twice as long for a file of much the same size."""
    frame = av.VideoFrame.from_ndarray(pixels, "rgb24" if pixels.shape[2] == 3 else "rgba")
    codec = av.CodecContext.create("png", "w")
    codec.width, codec.height, codec.pix_fmt, codec.thread_count = frame.width, frame.height, frame.format.name, 1
    codec.options = {"pred": "up", "compression_level": "1", "aspect": "1/1"}
    return b"".join(map(bytes, [*codec.encode(frame), *codec.encode(None)]))
