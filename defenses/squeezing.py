"""Defenses that throw away fine detail."""

import io
from typing import Annotated

import numpy as np
from PIL import Image
from pydantic import Field
from torch import Tensor

import harness
from harness.pixels import from_bytes, to_bytes


@harness.defense(
    "jpeg", paper="Guo et al., Countering Adversarial Images using Input Transformations, ICLR 2018"
)
def jpeg(images: Tensor, rng: harness.Rng, *, quality: Annotated[int, Field(ge=1, le=100)] = 75) -> Tensor:
    """Compress to JPEG and back, with Pillow's encoder."""
    files = [io.BytesIO() for _ in images]
    for image, file in zip(images, files, strict=True):
        Image.fromarray(to_bytes(image)).save(file, "JPEG", quality=quality)
    return from_bytes([np.asarray(Image.open(file)) for file in files], images.device)


@harness.defense(
    "bit-red",
    paper="Xu et al., Feature Squeezing, NDSS 2018",
    deviations=["The squeezer is used as a filter, as in transfer papers, and not as Xu et al.'s detector."],
)
def bit_reduction(images: Tensor, rng: harness.Rng, *, bits: Annotated[int, Field(ge=1, le=8)] = 3) -> Tensor:
    """Round each channel to fewer bits. The default of 3 is Guo et al.'s."""
    steps = (1 << bits) - 1
    return (images * steps).round() / steps
