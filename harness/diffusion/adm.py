"""OpenAI's 256-pixel ImageNet diffusion models (Dhariwal and Nichol 2021), from their own files."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from diffusers.models.unets.unet_2d import UNet2DModel
from torch import Tensor, nn

from .adm_classifier import HEAD_WIDTH, MULTIPLIERS, NoisyClassifier
from .prior import PixelPrior
from .step import Step, linear_schedule

_PARTS = {
    "time_embed.0": "time_embedding.linear_1",
    "time_embed.2": "time_embedding.linear_2",
    "label_emb": "class_embedding",
    "input_blocks.0.0": "conv_in",
    "middle_block.0": "mid_block.resnets.0",
    "middle_block.1": "mid_block.attentions.0",
    "middle_block.2": "mid_block.resnets.1",
    "out.0": "conv_norm_out",
    "out.2": "conv_out",
}
_LAYERS = {
    "in_layers.0": "norm1",
    "in_layers.2": "conv1",
    "emb_layers.1": "time_emb_proj",
    "out_layers.0": "norm2",
    "out_layers.3": "conv2",
    "skip_connection": "conv_shortcut",
    "norm": "group_norm",
    "proj_out": "to_out.0",
}


class Adm(PixelPrior):
    abilities = frozenset({"pixels", "unconditional"})

    def __init__(self, weights: Path) -> None:
        super().__init__(load_unet(weights), linear_schedule(), 256)

    def outputs(self, z: Tensor, step: Step, condition: Tensor | None) -> Tensor:
        output: Tensor = self.denoiser(z.to(self.dtype), step.t, condition).sample
        return output.float()


class ConditionalAdm(Adm):
    """It has no null class, so its class guidance comes from a classifier of noisy images."""

    abilities = frozenset({"pixels", "classes"})

    def __init__(self, weights: Path, classifier: Path) -> None:
        super().__init__(weights)
        self.classifier = load_classifier(classifier)

    def condition(self, labels: Tensor, texts: Sequence[str]) -> Tensor:
        return labels

    @torch.enable_grad()
    def _towards(self, z: Tensor, step: Step, condition: Tensor, epsilon: Tensor) -> Tensor:
        z = z.detach().requires_grad_()
        logits = self.classifier(z.to(self.dtype), torch.full_like(condition, step.t)).float()
        (gradient,) = torch.autograd.grad(logits.log_softmax(1).gather(1, condition[:, None]).sum(), z)
        return -step.noise * gradient


def load_classifier(file: Path) -> nn.Module:
    state = torch.load(file, "cpu", weights_only=True)
    classifier = NoisyClassifier(width=state["time_embed.0.weight"].shape[1])
    classifier.load_state_dict(state)
    return classifier.eval()


def build_unet(width: int, classes: int | None) -> nn.Module:
    unet: nn.Module = UNet2DModel(
        sample_size=256,
        out_channels=6,
        block_out_channels=tuple(width * multiplier for multiplier in MULTIPLIERS),
        down_block_types=("ResnetDownsampleBlock2D",) * 3 + ("AttnDownBlock2D",) * 3,
        up_block_types=("AttnUpBlock2D",) * 3 + ("ResnetUpsampleBlock2D",) * 3,
        downsample_type="resnet",
        upsample_type="resnet",
        resnet_time_scale_shift="scale_shift",
        attention_head_dim=HEAD_WIDTH,
        attn_norm_num_groups=32,  # otherwise scale-shift mode drops the middle attention's norm
        num_class_embeds=classes,
    )
    return unet


def load_unet(file: Path) -> nn.Module:
    state = torch.load(file, "cpu", weights_only=True)
    width = state["time_embed.0.weight"].shape[1]
    with torch.device("meta"):
        unet = build_unet(width, len(state["label_emb.weight"]) if "label_emb.weight" in state else None)
    unet.load_state_dict(
        {name: part for key in state for name, part in _convert(key, state[key].float())}, assign=True
    )
    return unet.eval()


def _convert(key: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """One of OpenAI's tensors under diffusers' names."""
    match = re.fullmatch(r"(label_emb|(?:input|output)_blocks\.\d+\.\d|\w+\.\d)\.?(.*)\.(weight|bias)", key)
    if match is None:
        raise ValueError(f"{key} is not a key of an ADM checkpoint")
    part, layer, kind = _PARTS.get(match[1]) or _block(match[1]), match[2], match[3]
    if layer == "qkv":
        # q, k and v are interleaved within each head. Cutting into thirds loads cleanly, and is wrong.
        by_head = tensor.squeeze(-1).unflatten(0, (-1, 3, HEAD_WIDTH))
        for name, third in zip("qkv", by_head.unbind(1), strict=True):
            yield f"{part}.to_{name}.{kind}", third.flatten(0, 1).contiguous()
    elif layer:
        yield f"{part}.{_LAYERS[layer]}.{kind}", tensor.squeeze(-1) if layer == "proj_out" else tensor
    else:
        yield f"{part}.{kind}", tensor


def _block(name: str) -> str:
    """OpenAI numbers its blocks straight through, three to a level."""
    side, number, position = name.split(".")
    if side == "input_blocks":
        level, index = divmod(int(number) - 1, 3)
        kind = "downsamplers.0" if index == 2 else f"{('resnets', 'attentions')[int(position)]}.{index}"
        return f"down_blocks.{level}.{kind}"
    level, index = divmod(int(number), 3)
    kinds = [f"resnets.{index}", *([f"attentions.{index}"] if level < 3 else []), "upsamplers.0"]
    return f"up_blocks.{level}.{kinds[int(position)]}"
