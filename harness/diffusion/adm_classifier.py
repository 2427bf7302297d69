"""ADM's classifier of noisy images. The attribute names are those of OpenAI's checkpoint."""

import torch
from diffusers.models.embeddings import get_timestep_embedding
from torch import Tensor, nn
from torch.nn import functional as F

HEAD_WIDTH = 64
_GROUPS = 32
MULTIPLIERS = (1, 1, 2, 2, 4, 4)


class NoisyClassifier(nn.Module):
    """Takes 256-pixel images in [−1, 1] with their timesteps, and gives 1,000 logits."""

    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.width, time = width, 4 * width
        self.time_embed = nn.Sequential(nn.Linear(width, time), nn.SiLU(), nn.Linear(time, time))
        blocks: list[list[nn.Module]] = [[nn.Conv2d(3, width, 3, padding=1)]]
        channels = width
        for level, multiplier in enumerate(MULTIPLIERS):
            for _ in range(2):
                attention = [_Attention(width * multiplier)] if level >= 3 else []
                blocks.append([_Residual(channels, width * multiplier, time), *attention])
                channels = width * multiplier
            if level < len(MULTIPLIERS) - 1:
                blocks.append([_Residual(channels, channels, time, halve=True)])
        self.input_blocks = nn.ModuleList(nn.ModuleList(block) for block in blocks)
        self.middle_block = nn.ModuleList(
            [_Residual(channels, channels, time), _Attention(channels), _Residual(channels, channels, time)]
        )
        self.out = nn.Sequential(nn.GroupNorm(_GROUPS, channels), nn.SiLU(), _AttentionPool(channels))
        self._layers = [*(layer for block in blocks for layer in block), *self.middle_block, self.out]

    def forward(self, x: Tensor, timesteps: Tensor) -> Tensor:
        waves = get_timestep_embedding(timesteps, self.width, flip_sin_to_cos=True, downscale_freq_shift=0)
        time = self.time_embed(waves.to(x.dtype))
        for layer in self._layers:
            x = layer(x, time) if isinstance(layer, _Residual) else layer(x)
        return x


class _Residual(nn.Module):
    def __init__(self, before: int, after: int, time: int, halve: bool = False) -> None:
        super().__init__()
        self.in_layers = nn.Sequential(
            nn.GroupNorm(_GROUPS, before), nn.SiLU(), nn.Conv2d(before, after, 3, padding=1)
        )
        self.emb_layers = nn.Sequential(nn.SiLU(), nn.Linear(time, 2 * after))
        # The third was dropout in training.
        self.out_layers = nn.Sequential(
            nn.GroupNorm(_GROUPS, after), nn.SiLU(), nn.Identity(), nn.Conv2d(after, after, 3, padding=1)
        )
        self.skip_connection = nn.Identity() if before == after else nn.Conv2d(before, after, 1)
        self.pool = nn.AvgPool2d(2) if halve else nn.Identity()

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        h = self.in_layers[2](self.pool(self.in_layers[:2](x)))
        scale, shift = self.emb_layers(time)[..., None, None].chunk(2, dim=1)
        h = self.out_layers[1:](self.out_layers[0](h) * (1 + scale) + shift)
        total: Tensor = self.skip_connection(self.pool(x)) + h
        return total


class _Attention(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(_GROUPS, channels)
        self.qkv = nn.Conv1d(channels, 3 * channels, 1)
        self.proj_out = nn.Conv1d(channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        by_head = self.qkv(self.norm(x.flatten(2))).unflatten(1, (-1, 3, HEAD_WIDTH))
        change: Tensor = self.proj_out(_attend(*by_head.unbind(2)))
        return x + change.view_as(x)


class _AttentionPool(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.positional_embedding = nn.Parameter(torch.zeros(channels, 8 * 8 + 1))
        self.qkv_proj = nn.Conv1d(channels, 3 * channels, 1)
        self.c_proj = nn.Conv1d(channels, 1000, 1)

    def forward(self, x: Tensor) -> Tensor:
        tokens = torch.cat([x.mean((2, 3))[..., None], x.flatten(2)], dim=2) + self.positional_embedding
        # Unlike the other attention layers, this one keeps q, k and v in whole thirds.
        thirds = self.qkv_proj(tokens).unflatten(1, (3, -1, HEAD_WIDTH))
        logits: Tensor = self.c_proj(_attend(*thirds.unbind(1)))
        return logits[..., 0]


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """From N × heads × width × positions, to N × channels × positions."""
    return F.scaled_dot_product_attention(q.mT, k.mT, v.mT).mT.flatten(1, 2)
