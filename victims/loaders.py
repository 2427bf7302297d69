"""Classifiers from timm and transformers. Size and normalisation come with the checkpoint unless set."""

from pathlib import Path
from typing import Annotated

from pydantic import PositiveInt

import harness

Channels = tuple[float, float, float]
_IMAGENET_CLASSES = 1000


def timm_classifier(
    *,
    model: str,
    weights: Annotated[Path, harness.Weights("model.safetensors")],
    size: PositiveInt | None = None,
    mean: Channels | None = None,
    std: Channels | None = None,
) -> harness.Classifier:
    """An image classifier from timm. Local weights are a state dict, or a folder with model.safetensors."""
    import timm
    from timm.data.config import resolve_model_data_config

    file = weights / "model.safetensors" if weights.is_dir() else weights
    # `custom_load` would read the file as the JAX original that some checkpoints came from.
    module = timm.create_model(
        model, pretrained=True, pretrained_cfg_overlay={"file": str(file), "custom_load": False}
    )
    config = resolve_model_data_config(module)
    return harness.Classifier(
        module,
        size=size or config["input_size"][1:],
        mean=mean or config["mean"],
        std=std or config["std"],
        classes=_imagenet_names() if module.num_classes == _IMAGENET_CLASSES else None,
    )


def transformers_classifier(
    *,
    weights: Annotated[Path, harness.Weights("*.json", "*.safetensors")],
    size: PositiveInt | None = None,
    mean: Channels | None = None,
    std: Channels | None = None,
) -> harness.Classifier:
    """An image classifier from transformers, by hub id or folder."""
    import torch
    from PIL import Image
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    module, report = AutoModelForImageClassification.from_pretrained(weights, output_loading_info=True)
    if missing := report["missing_keys"]:
        raise harness.HarnessError(f"The checkpoint lacks {min(missing)}, so it is not a trained classifier.")
    # Processors describe themselves in many ways, but black and white show what any of them does.
    processor = AutoImageProcessor.from_pretrained(weights)
    pictures = [Image.new("RGB", (256, 256), colour) for colour in ("black", "white")]
    black, white = processor(pictures, return_tensors="pt").pixel_values
    spread = 1 / (white - black).mean((1, 2), dtype=torch.float64)
    names = [name for _, name in sorted(module.config.id2label.items())]
    return harness.Classifier(
        module,
        size=size or tuple(black.shape[1:]),
        mean=mean or (-black.mean((1, 2), dtype=torch.float64) * spread).round(decimals=6).tolist(),
        std=std or spread.round(decimals=6).tolist(),
        classes=None if names[0] == "LABEL_0" else names,
    )


def _imagenet_names() -> list[str]:
    from timm.data.imagenet_info import ImageNetInfo

    info = ImageNetInfo()
    return [info.index_to_description(index) for index in range(_IMAGENET_CLASSES)]
