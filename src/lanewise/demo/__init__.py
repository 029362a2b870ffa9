"""A small digit classifier, and the scribbles that it reads. `scripts/train_demo.py` builds it."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from lanewise.dtypes import Array

MODEL = Path(__file__).with_name("digits.onnx")
SIDE = 16
_FINE = 4  # strokes are drawn this much larger, and then shrunk

# For each digit, the points that a pen passes: x from 0 to 4, then y from 0 at the top to 8.
_PATHS = (
    "20 01 04 07 28 47 44 41 20",
    "12 20 24 28",
    "02 10 30 42 34 08 48",
    "01 20 41 43 24 45 47 28 07",
    "38 30 05 45",
    "40 10 04 23 45 47 28 07",
    "30 12 05 07 28 47 45 24 05",
    "00 40 24 18",
    "20 01 03 45 47 28 07 05 43 41 20",
    "43 24 03 01 20 41 43 36 18",
)


def scribble(digit: int, rng: np.random.Generator) -> Array:
    """A picture of the digit, with ink from 0 to 1, in an unsteady hand."""
    points = np.array([divmod(int(xy), 10) for xy in _PATHS[digit].split()], np.float64) - (2, 4)
    points += rng.normal(0, 0.3, points.shape)
    slant = np.diag([1.8, 1.45]) + rng.normal(0, [[0.25, 0.2], [0.25, 0.1]])
    points = (points @ slant + SIDE / 2 + rng.normal(0, 0.6, 2)) * _FINE
    image = Image.new("L", (SIDE * _FINE, SIDE * _FINE))
    ImageDraw.Draw(image).line(points.ravel().tolist(), 255, int(rng.integers(5, 9)), "curve")
    return np.asarray(image.reduce(_FINE), np.float32) / np.float32(255)
