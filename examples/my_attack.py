"""A new attack is one decorated function: harness run --plugin my_attack.py --attack my-fgsm --victims all"""

import torch

import harness


@harness.attack("my-fgsm")
def my_fgsm(batch: harness.Batch, surrogate: harness.Surrogate, *, epsilon: float = 8 / 255) -> torch.Tensor:
    images = batch.images.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(surrogate.loss(images, batch).sum(), images)
    return (batch.images + epsilon * gradient.sign()).clamp(0, 1)
