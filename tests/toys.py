"""Victims whose decision boundaries are known. The class is the brightest channel: blue, green or red."""

import torch
from torch import nn

import harness

LOADS = []


def _brightest(*front):
    head = nn.Linear(3, 3, bias=False)
    head.weight.data = 100 * torch.eye(3).flip(0)
    return nn.Sequential(*front, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


@harness.victim("linear", groups=["toys"])
def linear():
    LOADS.append("linear")
    return harness.Classifier(_brightest(), size=32)


@harness.victim("conv", groups=["toys"])
def conv():
    """The same rule, behind a convolution and a batch norm, at another size."""
    LOADS.append("conv")
    blur = nn.Conv2d(3, 3, 3, stride=2, padding=1, bias=False)
    blur.weight.data = torch.eye(3)[:, :, None, None].expand(3, 3, 3, 3) / 9
    return harness.Classifier(_brightest(blur, nn.BatchNorm2d(3), nn.ReLU()), size=24)


@harness.defense("jitter")
def jitter(images, rng, *, amount: float = 0.1):
    return (images + amount * rng.normal_like(images)).clamp(0, 1)
