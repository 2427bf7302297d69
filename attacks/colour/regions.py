"""Dividing an image into regions: by colour, or by what a segmenter sees there."""

from pathlib import Path
from typing import Annotated

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import harness
from harness.models.auxiliary import opened
from harness.pixels import resize

SegmenterFolder = Annotated[Path, harness.Weights("*.json", "*.safetensors")]
SEGMENTER = {"segmenter": "openmmlab/upernet-swin-tiny"}
ADE20K_CLASSES = 150


def clusters(values: Tensor, count: int, rng: harness.Rng) -> Tensor:
    """N×count×pixels: each pixel's cluster under k-means, as ones and zeros. A cluster may be empty."""
    points = values.flatten(2).mT
    centres = points.take_along_dim(rng.integers(count, 1, high=points.shape[1]), dim=1)
    for _ in range(10):
        members = F.one_hot(torch.cdist(points, centres).argmin(2), count).mT.float()
        centres = means(members, points)
    return members


def means(members: Tensor, points: Tensor) -> Tensor:
    """N×clusters×C, from the members and N×pixels×C values."""
    return members @ points / members.sum(2, keepdim=True).clamp(min=1)


def segment(images: Tensor, folder: Path) -> tuple[Tensor, Tensor]:
    """Each pixel's probability and its ADE20K class, counted from 0. Both are N×H×W."""
    segmenter = opened(Segmenter, folder, images.device)
    confidences, classes = zip(
        *(segmenter(image).softmax(1).max(1) for image in images.split(1)), strict=True
    )
    return torch.cat(confidences), torch.cat(classes)


class Segmenter(nn.Module):
    """Any of transformers' semantic segmentation models that was trained on ADE20K."""

    def __init__(self, folder: Path) -> None:
        from transformers import AutoImageProcessor, AutoModelForSemanticSegmentation

        super().__init__()
        self.network = AutoModelForSemanticSegmentation.from_pretrained(folder)
        if (count := self.network.config.num_labels) != ADE20K_CLASSES:
            raise harness.HarnessError(f"It has {count} classes, and ADE20K has {ADE20K_CLASSES}.")
        self.processor = AutoImageProcessor.from_pretrained(folder)

    def forward(self, images: Tensor) -> Tensor:
        inputs = self.processor(images, do_rescale=False, return_tensors="pt").pixel_values
        return resize(self.network(inputs.to(images.device)).logits, images.shape[-2:])
