"""The purifying networks. The layer names are those of their published checkpoints."""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_WIDTH, _GROWTH, _DEPTH = 64, 32, 23


def nrp() -> nn.Module:
    def block() -> nn.Module:
        return _Residual(0.2, RDB1=_Dense(), RDB2=_Dense(), RDB3=_Dense())

    trunk = nn.Sequential(*(block() for _ in range(_DEPTH)))
    return _named(conv_first=_convolution(3, _WIDTH), RRDB_trunk=trunk, trunk_conv=_convolution(_WIDTH, 3))


def nrp_resg() -> nn.Module:
    def block() -> nn.Module:
        return _Residual(
            1, conv1=_convolution(_WIDTH, _WIDTH), relu=nn.ReLU(), conv2=_convolution(_WIDTH, _WIDTH)
        )

    trunk = nn.Sequential(*(block() for _ in range(_DEPTH)))
    return _named(
        conv_first=_convolution(3, _WIDTH),
        relu=nn.LeakyReLU(0.1),
        recon_trunk=trunk,
        conv_last=_convolution(_WIDTH, 3),
    )


class Edsr(nn.Module):
    """EDSR-baseline ×2, on pixels from 0 to 255."""

    def __init__(self) -> None:
        super().__init__()
        bodies = (
            nn.Sequential(_convolution(_WIDTH, _WIDTH), nn.ReLU(), _convolution(_WIDTH, _WIDTH))
            for _ in range(16)
        )
        self.sub_mean, self.add_mean = nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1)
        self.head = nn.Sequential(_convolution(3, _WIDTH))
        self.body = nn.Sequential(*(_Residual(1, body=body) for body in bodies), _convolution(_WIDTH, _WIDTH))
        self.tail = nn.Sequential(
            nn.Sequential(_convolution(_WIDTH, 4 * _WIDTH), nn.PixelShuffle(2)), _convolution(_WIDTH, 3)
        )

    def forward(self, x: Tensor) -> Tensor:
        features = self.head(self.sub_mean(x))
        enlarged: Tensor = self.add_mean(self.tail(features + self.body(features)))
        return enlarged


class _Residual(nn.Module):
    def __init__(self, scale: float, **layers: nn.Module) -> None:
        super().__init__()
        self.scale = scale
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x: Tensor) -> Tensor:
        change = x
        for layer in self.children():
            change = layer(change)
        return x.add(change, alpha=self.scale)


class _Dense(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        for index in range(5):
            self.add_module(
                f"conv{index + 1}", _convolution(_WIDTH + index * _GROWTH, _GROWTH if index < 4 else _WIDTH)
            )

    def forward(self, x: Tensor) -> Tensor:
        *growing, last = self.children()
        seen = x
        for layer in growing:
            seen = torch.cat([seen, F.leaky_relu(layer(seen), 0.2)], dim=1)
        return x.add(last(seen), alpha=0.2)


def _convolution(before: int, after: int) -> nn.Module:
    return nn.Conv2d(before, after, 3, padding=1)


def _named(**layers: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(layers))
