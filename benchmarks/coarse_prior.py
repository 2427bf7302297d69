"""What a diffusion prior adds to `coarse` at equal distortion. A plugin: see docs/coarse.md."""

from functools import partial
from unittest.mock import patch

from harness.attacks.coarse.allowance import Allowance
from harness.attacks.coarse.attack import coarse
from torch import Tensor

import harness
from harness.pixels import resize


class Denoised(Allowance):
    """The same floors. The band that the prior sees is replaced by what one denoising step keeps of it."""

    def __init__(
        self, images: Tensor, ssim_loss: float, rms: float, energy: float, prior: harness.Prior
    ) -> None:
        super().__init__(images, ssim_loss, rms, energy)
        self._prior, self._step = prior, prior.steps(80, 4)[0]  # the level that TRAIL starts from
        self._origin = self._denoised(images)

    def steepest(self, slope: Tensor) -> Tensor:
        change = self.fill(super().steepest(slope), halvings=4)
        # What denoising does to the clean image is left out, since it would only use up the budget.
        removed = self._denoised(self.apply(change)) - self._origin
        return change + resize(removed, change.shape[2:], "bicubic")

    def _denoised(self, images: Tensor) -> Tensor:
        """What the prior would add to the images."""
        clean, _ = self._prior.encode(images)
        z = self._step.signal * clean
        return (self._step.estimate_clean(z, self._prior.predict(z, self._step)) - clean) / 2


@harness.attack("coarse-prior", needs=["pixels"], defaults={"prior": "ddpm-cifar10-32"})
def coarse_prior(batch: harness.Batch, surrogate: harness.Surrogate, *, prior: harness.Prior) -> Tensor:
    """`coarse` with its defaults, each step's change passed through the prior."""
    with patch("harness.attacks.coarse.attack.Allowance", partial(Denoised, prior=prior)):
        return coarse(batch, surrogate)
