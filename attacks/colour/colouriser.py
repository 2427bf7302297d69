"""Zhang et al.'s colouriser with user hints (SIGGRAPH 2017). The layer names are those of its checkpoint."""

import torch
from torch import Tensor, nn


class Colouriser(nn.Module):
    """Takes (L − 50)/100, the hints' ab/110 and a mask of ±0.5, with sides that are multiples of 8.

    Gives logits of 529 colours at a quarter of the size, and ab/110.
    """

    def __init__(self) -> None:
        super().__init__()
        self.model1, self.model2 = _block(4, 64, 2), _block(64, 128, 2)
        self.model3, self.model4 = _block(128, 256, 3), _block(256, 512, 3)
        self.model5, self.model6, self.model7 = (_block(512, 512, 3, dilation) for dilation in (2, 2, 1))
        self.model8up, self.model3short8 = _up(512, 256), _single(256, 256, 3)
        self.model8 = nn.Sequential(nn.ReLU(), *_block(256, 256, 2))
        self.model9up, self.model2short9 = _up(256, 128), _single(128, 128, 3)
        self.model9 = nn.Sequential(nn.ReLU(), *_block(128, 128, 1))
        self.model10up, self.model1short10 = _up(128, 128), _single(64, 128, 3)
        self.model10 = nn.Sequential(nn.ReLU(), *_single(128, 128, 3), nn.LeakyReLU(0.2))
        self.model_class, self.model_out = _single(256, 529, 1), _single(128, 2, 1)

    def forward(self, lightness: Tensor, hints: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        full = self.model1(torch.cat([lightness, hints, mask], dim=1))
        half = self.model2(full[..., ::2, ::2])
        quarter = self.model3(half[..., ::2, ::2])
        eighth = self.model7(self.model6(self.model5(self.model4(quarter[..., ::2, ::2]))))
        quarter = self.model8(self.model8up(eighth) + self.model3short8(quarter))
        half = self.model9(self.model9up(quarter) + self.model2short9(half))
        full = self.model10(self.model10up(half) + self.model1short10(full))
        return self.model_class(quarter), self.model_out(full).tanh()


def _block(before: int, width: int, depth: int, dilation: int = 1) -> nn.Sequential:
    block = nn.Sequential()
    for inputs in [before] + [width] * (depth - 1):
        block.extend([nn.Conv2d(inputs, width, 3, padding=dilation, dilation=dilation), nn.ReLU()])
    return block.append(nn.BatchNorm2d(width))


def _single(before: int, after: int, kernel: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(before, after, kernel, padding=kernel // 2))


def _up(before: int, after: int) -> nn.Sequential:
    return nn.Sequential(nn.ConvTranspose2d(before, after, 4, 2, 1))
