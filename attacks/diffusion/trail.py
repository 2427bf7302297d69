"""TRAIL: test-time adaptation of a diffusion model, then guided sampling."""

from collections.abc import Sequence
from functools import partial
from math import sqrt
from typing import Literal

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

import harness
from harness.diffusion.sampling import Scaling, push
from harness.diffusion.step import Step

from .resample import PAPER, SMALL, resample


@harness.attack(
    "trail",
    paper="TRAIL: Transferable Robust Adversarial Images via Latent diffusion",
    deviations=[
        "Eq. 5 and Eq. 13 as printed would help the classifier. The signs here follow the prose.",
        "The paper gives no α, β, guidance scale, optimiser, prompt or resolution. This uses α = 1, Adam, "
        "the empty prompt and the images' own size. β and the scale were tuned on the small prior only.",
        "The distance is the mean squared error, as the text says; Eq. 6 prints a norm.",
        "The adversarial term is the log-odds, which has cross-entropy's gradient direction but does not "
        "vanish on confident images. objective=cross-entropy is the paper's.",
        "Guidance is scaled to unit RMS and steps by scale·√β_t, so that one scale suits any prior. "
        "guidance=variance is Eq. 13's Σ·∇.",
        "The small preset is a variant: a 32-pixel DDPM edits only the coarse band, from step 4, "
        "after 10 adaptation steps at a higher learning rate.",
    ],
    presets={"small": {**SMALL, "adaptation_steps": 10, "learning_rate": 3e-4}, "paper": PAPER},
    needs=["unconditional"],
    control=resample,
    batch_size=1,  # each image needs weights of its own
)
def trail(
    batch: harness.Batch,
    surrogate: harness.Surrogate,
    *,
    prior: harness.Prior,
    steps: PositiveInt = 80,
    start: PositiveInt = 8,
    adaptation_steps: NonNegativeInt = 100,
    learning_rate: PositiveFloat = 1e-5,
    distance_weight: NonNegativeFloat = 300.0,
    guidance_scale: NonNegativeFloat = 0.35,
    guidance: Scaling = "unit-rms",
    objective: Literal["log-odds", "cross-entropy"] = "log-odds",
    resolution: PositiveInt | None = None,
) -> Tensor:
    """Adapt the denoiser's weights to one image, then denoise that image under adversarial guidance.

    In the paper's notation `steps` is T, `start` is t*, `adaptation_steps` is N and `distance_weight` is β.
    """
    clean, decode = prior.encode(batch.images, resolution)
    path = prior.steps(steps, start)
    adversarial = surrogate.margin if objective == "log-odds" else surrogate.loss

    def loss(z: Tensor, epsilon: Tensor, step: Step) -> Tensor:
        """Eq. 7, at the clean estimate of Eq. 12."""
        image = decode(step.estimate_clean(z, epsilon))
        distance = (image - batch.images).square().mean((1, 2, 3))
        return (distance_weight * distance - adversarial(image, batch)).sum()

    def sample(route: Sequence[Step], rng: harness.Rng) -> Tensor:
        """Noise to t*, and take these guided steps (Eq. 13). No graph outlives a step."""
        z = path[0].add_noise(clean, rng.normal_like(clean))
        for step in route:
            epsilon = prior.predict(z.requires_grad_(), step)
            z_next = step.ddpm(z.detach(), epsilon.detach(), rng.normal_like(z))
            if guidance_scale:
                (gradient,) = torch.autograd.grad(loss(z, epsilon, step), z)
                z_next -= guidance_scale * push(gradient, step.variance, sqrt(step.beta), guidance)
            z = z_next
        return z

    # A stream of its own leaves the last sampling exactly the noise that the control gets.
    rng = batch.rng.fork("adaptation")
    with prior.adapt(partial(torch.optim.Adam, lr=learning_rate, fused=True)) as descend:
        for _ in range(adaptation_steps):
            stop = int(rng.integers(high=start))
            z = sample(path[:stop], rng)
            descend(loss(z, prior.predict(z, path[stop]), path[stop]))  # one-step backpropagation, §3.4
        return decode(sample(path, batch.rng))
