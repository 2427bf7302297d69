"""A few steps of a diffusion method on full-size networks with random weights. Nothing is downloaded."""

from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch

from ..core.batch import Batch
from ..core.rng import Rng
from ..diffusion.untrained import UNTRAINED
from ..models.classifier import Classifier
from ..models.model import Model
from ..models.surrogate import Surrogate
from ..models.tuning import tune_for_gradients, tune_prior
from ..models.winograd import use_winograd
from ..registry import Component

SURROGATE, SIZE, _CLASSES = "resnet50", 224, 1000


def rehearsal(
    method: Component, values: dict[str, Any], device: torch.device, dtype: torch.dtype | None, count: int = 1
) -> Callable[[], object]:
    """A function that runs an attack on ResNet-50, or a defense. Without a `dtype` nothing is tuned."""
    ids, labels = (
        [str(number) for number in range(count)],
        torch.zeros(count, dtype=torch.long, device=device),
    )
    batch = Batch(torch.rand(count, 3, SIZE, SIZE, device=device), labels, labels + 1, ids, Rng(ids, device))
    with torch.device(device):
        prior = UNTRAINED[values["prior"]]().eval().requires_grad_(False)
    if dtype:
        use_winograd(tune_prior(prior, device, dtype).denoiser)
    values = values | {"prior": prior}
    if method.kind == "defense":
        return torch.no_grad()(partial(method.function, batch.images, batch.rng, **values))
    model: Model = Classifier(timm.create_model(SURROGATE), size=SIZE, classes=["class"] * _CLASSES)
    model.eval().requires_grad_(False).to(device)
    if dtype:
        rewrites = ["channels-last", "bfloat16"] if dtype == torch.bfloat16 else ["channels-last"]
        model, _ = tune_for_gradients(model, batch.images, dtype, known=rewrites)
    return partial(method.function, batch, Surrogate([model]), **values)
