"""A task says what an attack should maximise, and what a model's output amounts to."""

from typing import NamedTuple, Protocol

from torch import Tensor

from ..batch import Batch


class Verdict(NamedTuple):
    """A victim's answer on one image."""

    answer: int
    confidence: float
    correct: bool
    on_target: bool


class Task(Protocol):
    name: str

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        """The customary objective, per image. Attacks maximise it."""

    def margin(self, outputs: Tensor, batch: Batch) -> Tensor:
        """An objective with the same aim that never saturates. It is near zero at the decision boundary."""

    def aimed_loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        """The targeted objective. In an untargeted run it aims at the nearest wrong answer."""

    def evidence(self, outputs: Tensor, one: Batch) -> Tensor:
        """How strongly each output supports the true answer of the batch's one image."""

    def judge(self, outputs: Tensor, batch: Batch) -> list[Verdict]: ...
