"""What an attack is given."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from .rng import Rng


@dataclass(frozen=True)
class Batch:
    """The images that an attack is given, with their labels, targets and random generators."""

    images: Tensor
    """Float32, N×3×H×W, in [0, 1]. An attack that generates from noise gets plain grey."""
    labels: Tensor
    """The N true classes, or people."""
    targets: Tensor | None
    """The N classes to reach, or None in an untargeted run."""
    ids: Sequence[str]
    rng: Rng
    partners: Tensor | None = None
    """In verification, the N images that these are compared with."""

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: slice | list[int]) -> "Batch":
        """Some of the images. They keep drawing from their own generators."""
        chosen = list(range(len(self))[rows]) if isinstance(rows, slice) else rows
        targets = None if self.targets is None else self.targets[chosen]
        partners = None if self.partners is None else self.partners[chosen]
        ids = [self.ids[row] for row in chosen]
        return Batch(self.images[chosen], self.labels[chosen], targets, ids, self.rng[chosen], partners)
