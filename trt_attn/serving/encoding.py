"""From pixels to an image's file."""

import io

import numpy as np
from PIL import Image


def encode(pixels: np.ndarray, format: str, quality: int = 100) -> bytes:
    """`pixels` are uint8 [height, width, 3 or 4]. `format` is png, or jpeg or webp, which take the `quality`."""
    image, file = Image.fromarray(pixels), io.BytesIO()
    if format == "jpeg" and image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    image.save(file, format, **{"compress_level": 1} if format == "png" else {"quality": quality})
    return file.getvalue()
