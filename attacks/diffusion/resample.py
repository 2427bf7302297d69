"""The control for attacks that noise an image and denoise it again."""

from pydantic import PositiveInt
from torch import Tensor

import harness

SMALL = {"prior": "ddpm-cifar10-32", "start": 4}
PAPER = {"prior": "stable-diffusion-2-base"}


@harness.attack("resample", needs=["unconditional"], presets={"small": SMALL, "paper": PAPER})
def resample(
    batch: harness.Batch,
    *,
    prior: harness.Prior,
    steps: PositiveInt = 80,
    start: PositiveInt = 8,
    resolution: PositiveInt | None = None,
) -> Tensor:
    """Noise the image to step `start` of `steps`, and denoise it with no attack at all.

    This alone changes predictions, so a generative attack's rate means little without it.
    """
    clean, decode = prior.encode(batch.images, resolution)
    path = prior.steps(steps, start)
    z = path[0].add_noise(clean, batch.rng.normal_like(clean))
    for step in path:
        z = step.ddpm(z, prior.predict(z, step), batch.rng.normal_like(z))
    return decode(z)
