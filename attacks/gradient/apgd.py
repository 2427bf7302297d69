"""Auto-PGD: PGD that chooses its own step size."""

from itertools import pairwise

import torch
from pydantic import PositiveInt
from torch import Tensor

import harness
from harness.pixels import linf_ball


@harness.attack(
    "apgd",
    paper="Croce and Hein, Reliable Evaluation of Adversarial Robustness with an Ensemble of Diverse "
    "Parameter-free Attacks, ICML 2020",
    deviations=[
        "It runs once, on the task's loss, and returns the point of highest loss, as Algorithm 1 does."
    ],
)
def apgd(
    batch: harness.Batch, surrogate: harness.Surrogate, *, epsilon: float = 16 / 255, steps: PositiveInt = 100
) -> Tensor:
    """Start with large steps. When an image's progress stalls, halve them and go back to its best point."""
    low, high = linf_ball(batch.images, epsilon)

    def evaluate(x: Tensor) -> tuple[Tensor, Tensor]:
        loss = surrogate.loss(x := x.detach().requires_grad_(), batch)
        return loss.detach().view(-1, 1, 1, 1), torch.autograd.grad(loss.sum(), x)[0]

    previous = best = x = (batch.images + batch.rng.uniform_like(low, -epsilon, epsilon)).clamp(low, high)
    loss, slope = best_loss, best_slope = evaluate(x)
    size, halved = torch.full_like(loss, 2 * epsilon), torch.zeros_like(loss, dtype=torch.bool)
    for start, end in pairwise(_checkpoints(steps)):
        rises, best_before = torch.zeros_like(loss), best_loss
        for step in range(start, end):
            ahead, share = (x + size * slope.sign()).clamp(low, high), 0.75 if step else 1
            previous, x = x, (x + share * (ahead - x) + (1 - share) * (x - previous)).clamp(low, high)
            loss_before, (loss, slope) = loss, evaluate(x)
            rises, better = rises + (loss > loss_before), loss > best_loss
            best, best_slope, best_loss = (
                x.where(better, best),
                slope.where(better, best_slope),
                loss.maximum(best_loss),
            )
        halved = (rises < 0.75 * (end - start)) | (~halved & (best_loss == best_before))
        size, x, slope = size.where(~halved, size / 2), best.where(halved, x), best_slope.where(halved, slope)
    return best.where(slope.isfinite(), torch.nan)


def _checkpoints(steps: int) -> list[int]:
    """After 22% of the steps, and then at gaps that shrink by 3% down to 6%."""
    percents = [0, 22]
    while percents[-1] < 100:
        percents.append(percents[-1] + max(percents[-1] - percents[-2] - 3, 6))
    return sorted({min(-(-percent * steps // 100), steps) for percent in percents})
