"""The interface through which attacks and defenses use a diffusion model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise

import torch
from torch import Tensor, nn

from ..errors import HarnessError
from .step import Step

Decoder = Callable[[Tensor], Tensor]


class Prior(nn.Module, ABC):
    """A denoiser, its schedule, and a codec between images and the space it works in.

    Every tensor that goes in or comes out is float32, whatever precision the networks run in.
    """

    def __init__(self, denoiser: nn.Module, alphas_cumprod: Tensor) -> None:
        super().__init__()
        self.denoiser = denoiser
        self.alphas_cumprod: list[float] = alphas_cumprod.tolist()

    @property
    def dtype(self) -> torch.dtype:
        return next(self.denoiser.parameters()).dtype

    @abstractmethod
    def encode(self, images: Tensor, size: int | None = None) -> tuple[Tensor, Decoder]:
        """z₀ of the images at `size` pixels, and a differentiable way back to images of their own size."""

    @abstractmethod
    def predict(self, z: Tensor, step: Step) -> Tensor:
        """The noise ε in z_t, without conditioning. Differentiable in z and in the weights."""

    def steps(self, count: int, start: int | None = None) -> list[Step]:
        """The last `start` steps of an even grid of `count`, noisiest first."""
        trained, start = len(self.alphas_cumprod), count if start is None else start
        if not 1 <= start <= count <= trained:
            raise HarnessError(f"Need 1 ≤ start ({start}) ≤ steps ({count}) ≤ {trained}, the prior's own.")
        timesteps = [round(k * trained / count) - 1 for k in range(start, 0, -1)]
        levels = [self.alphas_cumprod[t] for t in timesteps] + [1.0]
        return [Step(t, *pair) for t, pair in zip(timesteps, pairwise(levels), strict=True)]

    @contextmanager
    def adapt(
        self, make_optimiser: Callable[[list[Tensor]], torch.optim.Optimizer]
    ) -> Iterator[Callable[[Tensor], None]]:
        """Yield a function that takes one optimiser step on a loss. The weights are restored on exit."""
        weights = list(self.denoiser.requires_grad_(True).parameters())
        pristine = [weight.detach().to("cpu", copy=True) for weight in weights]
        # Updates are too small for bfloat16 to hold, so they accumulate in float32.
        masters = [weight.detach().float() for weight in weights]
        optimiser = make_optimiser(masters)

        def descend(loss: Tensor) -> None:
            gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
            for master, gradient in zip(masters, gradients, strict=True):
                # Fused optimisers assume that a gradient is laid out like its weight.
                master.grad = torch.empty_like(master).copy_(gradient)
            optimiser.step()
            optimiser.zero_grad()
            assign(masters)

        @torch.no_grad()
        def assign(values: list[Tensor]) -> None:
            for weight, value in zip(weights, values, strict=True):
                weight.copy_(value)

        try:
            yield descend
        finally:
            assign(pristine)
            self.denoiser.requires_grad_(False)
