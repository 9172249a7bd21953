"""Names the colour and the shape in an image from its pixels. It shares nothing with the code that draws them."""

import colorsys

import numpy as np

HUES = {"red": 0, "yellow": 55, "green": 125, "blue": 225, "purple": 285}
OUTLINES = {  # In a bounding box from -1 to 1, with y downwards.
    "circle": lambda x, y: x**2 + y**2 <= 1,
    "square": lambda x, y: np.ones_like(x, bool),
    "triangle": lambda x, y: abs(x) <= (y + 1) / 2,
    "cross": lambda x, y: (abs(x) <= 1 / 3) | (abs(y) <= 1 / 3),
}


def read(image):
    """Such as "a red circle", or None unless it shows one clean shape in one colour."""
    pixels = np.asarray(image, float) / 255
    inside = pixels.max(axis=-1) > 0.5
    if not 0.05 < inside.mean() < 0.6:
        return None
    colour, shape = _colour(pixels[inside]), _shape(inside)
    return colour and shape and f"a {colour} {shape}"


def _colour(pixels):
    median = np.median(pixels, axis=0)
    if (abs(pixels - median).max(axis=-1) < 0.2).mean() < 0.8:
        return None
    hue, saturation, _ = colorsys.rgb_to_hsv(*median)
    if saturation < 0.15:
        return "white"
    return next((name for name, each in HUES.items() if abs((360 * hue - each + 180) % 360 - 180) < 20), None)


def _shape(inside):
    rows, columns = np.nonzero(inside)
    box = inside[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
    if not 0.85 < box.shape[0] / box.shape[1] < 1 / 0.85:
        return None
    y, x = np.meshgrid(*((2 * np.arange(side) + 1) / side - 1 for side in box.shape), indexing="ij")
    overlaps = {name: (box & outline(x, y)).sum() / (box | outline(x, y)).sum() for name, outline in OUTLINES.items()}
    best = max(overlaps, key=overlaps.get)
    return best if overlaps[best] > 0.8 else None
