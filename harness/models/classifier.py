"""A network together with its preprocessing."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..errors import HarnessError
from ..pixels import resize
from ..tasks import Task
from ..tasks.classification import Classification


class Classifier(nn.Module):
    """Takes float32 images in [0, 1] of any size, and gives float32 logits.

    Images are resized to `size` and normalised by `mean` and `std` before `module` sees them.
    `classes` names its outputs, so that class folders can be matched to them by name.
    """

    task: Task = Classification()

    def __init__(
        self,
        module: nn.Module,
        *,
        size: int | tuple[int, int] = 224,
        mean: Sequence[float] = (0.0, 0.0, 0.0),
        std: Sequence[float] = (1.0, 1.0, 1.0),
        classes: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        if not all(0 <= value <= 1 for value in mean) or not all(0 < value <= 1 for value in std):
            raise HarnessError(f"mean {mean} and std {std} must be for pixels in [0, 1], not 0–255.")
        self.module = module
        self.size = (size, size) if isinstance(size, int) else size
        self.mean = nn.Buffer(torch.tensor(mean, dtype=torch.float32).view(-1, 1, 1))
        self.std = nn.Buffer(torch.tensor(std, dtype=torch.float32).view(-1, 1, 1))
        self.classes = None if classes is None else list(classes)
        # The harness sets these when it tunes the model and matches it to a dataset.
        self.dtype = torch.float32
        self.layout = torch.contiguous_format
        self.one_at_a_time = False
        self.order: list[int] | None = None

    def forward(self, images: Tensor) -> Tensor:
        inputs = (resize(images, self.size) - self.mean) / self.std
        inputs = inputs.to(self.dtype, memory_format=self.layout)
        outputs = map(self.module, inputs.split(1 if self.one_at_a_time else len(inputs)))
        logits = torch.cat([getattr(output, "logits", output) for output in outputs]).float()
        return logits if self.order is None else logits[:, self.order]
