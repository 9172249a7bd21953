"""The training set of the demo's model: one coloured shape on a dark ground, and a prompt that names it."""

import random

import torch
from torch import Tensor

SIZE = 64
BACKGROUND = (28, 32, 44)
COLOURS = {
    "red": (230, 50, 50),
    "green": (60, 200, 80),
    "blue": (50, 110, 245),
    "yellow": (245, 215, 50),
    "purple": (180, 70, 220),
    "white": (235, 235, 235),
}
SHAPES = ("circle", "square", "triangle", "cross")
SUBJECTS = [(colour, shape) for colour in COLOURS for shape in SHAPES]


def draw(subjects: Tensor) -> Tensor:
    """An image in [-1, 1] for each index into `SUBJECTS`, at a random place and size."""
    count = len(subjects)
    pixels = torch.arange(SIZE) - (SIZE - 1) / 2
    x = pixels - torch.empty(count, 1, 1).uniform_(-3.5, 3.5)
    y = pixels[:, None] - torch.empty(count, 1, 1).uniform_(-3.5, 3.5)
    radius = torch.empty(count, 1, 1).uniform_(18.5, 21.5)
    far, near = torch.maximum(x.abs(), y.abs()), torch.minimum(x.abs(), y.abs())
    signed_distance = {
        "circle": torch.hypot(x, y) - radius,
        "square": far - 0.85 * radius,
        "triangle": torch.maximum((2 * x.abs() - y - radius) / 5**0.5, y - radius),
        "cross": torch.maximum(far - radius, near - radius / 3),
    }
    named = [SUBJECTS[index] for index in subjects]
    distance = torch.stack([signed_distance[shape][row] for row, (_, shape) in enumerate(named)])
    coverage = (0.5 - distance).clamp(0, 1)[:, None]
    ink = torch.tensor([COLOURS[colour] for colour, _ in named])[:, :, None, None]
    return (coverage * ink + (1 - coverage) * torch.tensor(BACKGROUND)[:, None, None]) / 127.5 - 1


def describe(subject: int) -> str:
    """A prompt of at most seven words for an index into `SUBJECTS`, often with words that mean nothing to the model."""
    before = random.choice(["a", "a", "a", "", "one", "a big", "draw me a", "picture of a"])
    after = random.choice(["", "", "", ".", "please", "on black"])
    return " ".join([before, *SUBJECTS[subject], after]).strip()
