"""One step of a diffusion process. Noising and denoising are written here and nowhere else."""

from dataclasses import dataclass
from math import sqrt

from torch import Tensor


@dataclass(frozen=True)
class Step:
    """The move from timestep `t` to the next less noisy level of a grid."""

    t: int
    alpha_bar: float
    alpha_bar_next: float

    @property
    def beta(self) -> float:
        """β_t of this grid, which may be coarser than the training schedule."""
        return 1 - self.alpha_bar / self.alpha_bar_next

    @property
    def variance(self) -> float:
        """The variance of the DDPM posterior. It is zero at the last step."""
        return self.beta * (1 - self.alpha_bar_next) / (1 - self.alpha_bar)

    def add_noise(self, clean: Tensor, noise: Tensor) -> Tensor:
        """A draw of z_t given z₀."""
        return sqrt(self.alpha_bar) * clean + sqrt(1 - self.alpha_bar) * noise

    def estimate_clean(self, z: Tensor, epsilon: Tensor) -> Tensor:
        """ẑ₀, from z_t and the noise predicted in it."""
        return (z - sqrt(1 - self.alpha_bar) * epsilon) / sqrt(self.alpha_bar)

    def ddpm(self, z: Tensor, epsilon: Tensor, noise: Tensor) -> Tensor:
        """An ancestral step (Ho et al. 2020, Algorithm 2)."""
        mean = (z - self.beta / sqrt(1 - self.alpha_bar) * epsilon) / sqrt(1 - self.beta)
        return mean + sqrt(self.variance) * noise
