"""Semantic adversarial examples: a random search over hue and saturation."""

from math import tau

import torch
from pydantic import PositiveInt
from torch import Tensor

import harness
from harness.attempts import Attempts


@harness.attack(
    "sae",
    paper="Hosseini and Poovendran, Semantic Adversarial Examples, CVPR Workshops 2018",
    deviations=["The small preset has 200 trials instead of 1,000, so its shifts grow faster."],
    presets={"small": {"trials": 200}},
    groups=["colour"],
)
def sae(batch: harness.Batch, surrogate: harness.Surrogate, *, trials: PositiveInt = 1000) -> Tensor:
    """Turn the hue at random, and shift the saturation ever further, until the surrogate is fooled."""
    from kornia.color import hsv_to_rgb, rgb_to_hsv

    clean, attempts = rgb_to_hsv(batch.images), Attempts(batch, surrogate, trials)
    for trial, (rows, part) in enumerate(attempts):
        hue, saturation, value = clean[rows].unbind(1)
        hue = (hue + part.rng.uniform(1, 1, high=tau)) % tau
        saturation = (saturation + part.rng.uniform(1, 1, low=-1) * trial / trials).clamp(0, 1)
        attempts.submit(hsv_to_rgb(torch.stack([hue, saturation, value], 1)))
    return attempts.images
