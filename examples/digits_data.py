"""scikit-learn's 8x8 digits, split once for training and for testing, and the model's file."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits

MODEL_PATH = Path(__file__).resolve().with_name("digits.onnx")

_HELD_OUT = 360
_WHITE = 16


def held_out() -> tuple[NDArray[Any], NDArray[Any]]:
    """Images, float32 [N, 1, 8, 8], and labels that neither training nor calibration saw."""
    return _part(slice(None, _HELD_OUT))


def training() -> tuple[NDArray[Any], NDArray[Any]]:
    """The other images and labels."""
    return _part(slice(_HELD_OUT, None))


def _part(part: slice) -> tuple[NDArray[Any], NDArray[Any]]:
    digits = load_digits()
    # Unlike the newer generators, RandomState gives the same order in every numpy release.
    chosen = np.random.RandomState(0).permutation(len(digits.target))[part]
    return (digits.images[chosen, None] / _WHITE).astype(np.float32), digits.target[chosen]
