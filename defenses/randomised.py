"""Defenses that ask the victim about several random versions of an image."""

from typing import Annotated

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

import harness

_DRAWS_FOR_A_GRADIENT = 2


@harness.defense(
    "rp",
    paper="Xie et al., Mitigating Adversarial Effects Through Randomization, ICLR 2018",
    deviations=[
        "The authors' sizes, 310 to 330 padded to 331, are for 299 pixels. They are scaled to the image.",
        "The victim resizes the padded image to its own size, where the authors' CNN takes it as it is.",
        "The small preset averages 4 draws instead of 30.",
    ],
    presets={"small": {"draws": 4}},
)
def resize_and_pad(
    images: Tensor, rng: harness.Rng, victim: harness.Guarded, *, draws: PositiveInt = 30
) -> harness.Decision:
    """Flip at random, enlarge to a random size, pad with grey at a random offset, and average the answers."""
    side = images.shape[-1]
    smallest, padded = (round(side * pixels / 299) for pixels in (310, 331))

    def version(image: Tensor, flip: float, size: float, left: float, top: float) -> Tensor:
        inner = smallest + int(size * (padded - smallest))
        x, y = (int(offset * (padded - inner + 1)) for offset in (left, top))
        enlarged = F.interpolate(image.flip(-1) if flip < 0.5 else image, (inner, inner), mode="nearest")
        return F.pad(enlarged, (x, padded - inner - x, y, padded - inner - y), value=0.5)

    def draw() -> Tensor:
        choices = zip(images.split(1), rng.uniform(4).tolist(), strict=True)
        return victim(torch.cat([version(image, *choice) for image, choice in choices]))

    return harness.Decision(
        victim.task.average(torch.stack([draw() for _ in range(1 if victim.attacked else draws)]))
    )


@harness.defense(
    "smoothing",
    paper="Cohen et al., Certified Adversarial Robustness via Randomized Smoothing, ICML 2019",
    deviations=[
        "This is the paper's PREDICT. No radius is certified.",
        "The small preset votes over 32 draws instead of 1,000, so it abstains more often.",
    ],
    presets={"small": {"draws": 32}},
    classifiers_only=True,
)
def smoothing(
    images: Tensor,
    rng: harness.Rng,
    victim: harness.Guarded,
    *,
    sigma: PositiveFloat = 0.5,
    draws: PositiveInt = 1000,
    alpha: Annotated[float, Field(gt=0, le=1)] = 0.001,
) -> harness.Decision:
    """Vote over Gaussian noise, and abstain unless the winner leads the runner-up significantly.

    It needs a victim trained under the same noise, such as resnet50-noise.
    """
    from scipy.special import bdtr

    def draw() -> Tensor:
        return victim(images + sigma * rng.normal_like(images))

    if victim.attacked:
        return harness.Decision(
            victim.task.average(torch.stack([draw() for _ in range(_DRAWS_FOR_A_GRADIENT)]))
        )
    votes = torch.zeros((), device=images.device)
    for _ in range(draws):
        logits = draw()
        votes = votes + F.one_hot(logits.argmax(1), logits.shape[1])
    first, second = votes.topk(2).values.T.long().cpu().numpy()
    p_values = torch.tensor(2 * bdtr(second, first + second, 0.5)).clamp(max=1)
    return harness.Decision(votes.log(), abstained=p_values > alpha)
