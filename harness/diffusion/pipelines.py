"""Priors read from saved diffusers pipelines."""

import json
from math import sqrt
from pathlib import Path
from typing import Any

import torch
from diffusers.models.autoencoders.autoencoder_kl import AutoencoderKL
from diffusers.models.unets.unet_2d import UNet2DModel
from diffusers.models.unets.unet_2d_condition import UNet2DConditionModel
from diffusers.schedulers.scheduling_ddpm import DDPMScheduler
from torch import Tensor
from transformers import AutoTokenizer, CLIPTextModel

from ..errors import Unusable
from ..pixels import resize
from .prior import Decoder, Prior
from .step import Step


def load_pipeline(folder: Path) -> Prior:
    kind = json.loads((folder / "model_index.json").read_bytes())["_class_name"]
    if kind in ("DDPMPipeline", "DDIMPipeline"):
        return PixelPrior(folder)
    if kind == "StableDiffusionPipeline":
        return StableDiffusion(folder)
    raise Unusable(f"{folder} holds a {kind}. A prior is a DDPMPipeline or a StableDiffusionPipeline.")


class _Pipeline(Prior):
    def __init__(self, folder: Path, network: Any) -> None:
        # Every scheduler's file describes the training schedule, whichever sampler it names.
        scheduler = DDPMScheduler.from_pretrained(_component(folder, "scheduler"))
        super().__init__(network.from_pretrained(_component(folder, "unet")), scheduler.alphas_cumprod)
        self._predicts = scheduler.config.prediction_type
        if self._predicts not in ("epsilon", "v_prediction"):
            raise Unusable(f"{folder} predicts {self._predicts!r}; only noise and v are supported.")

    def _epsilon(self, z: Tensor, step: Step, *condition: Tensor) -> Tensor:
        output: Tensor = self.denoiser(z.to(self.dtype), step.t, *condition).sample
        output = output[:, : z.shape[1]].float()  # further channels hold a learned variance
        if self._predicts == "v_prediction":
            return sqrt(step.alpha_bar) * output + sqrt(1 - step.alpha_bar) * z
        return output


class PixelPrior(_Pipeline):
    """An unconditional DDPM. It edits the band that it can see, and the photo keeps its finer detail."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, UNet2DModel)
        self._native_size: int = UNet2DModel.load_config(_component(folder, "unet"))["sample_size"]

    def encode(self, images: Tensor, size: int | None = None) -> tuple[Tensor, Decoder]:
        clean = 2 * resize(images, size or self._native_size) - 1

        def decode(z: Tensor) -> Tensor:
            return (images + resize((z - clean) / 2, images.shape[-2:], "bicubic")).clamp(0, 1)

        return clean, decode

    def predict(self, z: Tensor, step: Step) -> Tensor:
        return self._epsilon(z, step)


class StableDiffusion(_Pipeline):
    """Stable Diffusion 1.x or 2, under the empty prompt. By default it works at the images' own size."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, UNet2DConditionModel)
        self.vae: Any = AutoencoderKL.from_pretrained(folder / "vae")
        tokenizer = AutoTokenizer.from_pretrained(folder / "tokenizer")
        text_encoder = CLIPTextModel.from_pretrained(folder / "text_encoder", dtype=torch.float32)
        tokens = tokenizer("", padding="max_length", return_tensors="pt").input_ids
        with torch.no_grad():
            self.empty_prompt = torch.nn.Buffer(text_encoder(tokens).last_hidden_state)

    def encode(self, images: Tensor, size: int | None = None) -> tuple[Tensor, Decoder]:
        scale = self.vae.config.scaling_factor
        pixels = 2 * resize(images, size or images.shape[-2:]) - 1
        clean = scale * self.vae.encode(pixels.to(self.dtype)).latent_dist.mean.float()

        def decode(z: Tensor) -> Tensor:
            decoded = self.vae.decode((z / scale).to(self.dtype)).sample.float()
            return resize((decoded + 1) / 2, images.shape[-2:]).clamp(0, 1)

        return clean, decode

    def predict(self, z: Tensor, step: Step) -> Tensor:
        return self._epsilon(z, step, self.empty_prompt.expand(len(z), -1, -1))


def _component(folder: Path, name: str) -> Path:
    """Early pipelines keep all their files at the top."""
    return folder / name if (folder / name).is_dir() else folder
