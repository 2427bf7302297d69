"""The model that an attack may differentiate."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..batch import Batch
from .classifier import Classifier


class Surrogate(nn.Module):
    """One model, or an ensemble whose outputs are averaged. Calling it gives those outputs."""

    def __init__(self, members: Sequence[Classifier]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.task = members[0].task
        self.gradients = 0
        """Backward passes so far, one for each image and member."""

    def forward(self, images: Tensor) -> Tensor:
        outputs = torch.stack([member(images) for member in self.members]).mean(0)
        if outputs.requires_grad:
            outputs.register_hook(self._count)
        return outputs

    def loss(self, images: Tensor, batch: Batch) -> Tensor:
        """Per image, the objective to maximise for the run's task and goal: cross-entropy for classifiers."""
        return self.task.loss(self(images), batch)

    def margin(self, images: Tensor, batch: Batch) -> Tensor:
        """Like `loss`, but it does not saturate on confident images: log-odds for classifiers."""
        return self.task.margin(self(images), batch)

    def _count(self, gradient: Tensor) -> None:
        self.gradients += len(gradient) * len(self.members)
