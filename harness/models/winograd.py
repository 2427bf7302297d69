"""3×3 convolutions with a quarter of the multiplications (Lavin and Gray 2016), for float32 on a CPU.

They are most of a denoiser's or a purifier's time. cuDNN does this by itself, but oneDNN does not.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.grad import conv2d_weight

# F(4×4, 3×3): each 6×6 patch gives 4×4 outputs. A Kronecker square transforms rows and columns at once.
_B = [[4, 0, -5, 0, 1, 0], [0, -4, -4, 1, 1, 0], [0, 4, -4, -1, 1, 0]]
_B += [[0, -2, -1, 2, 1, 0], [0, 2, -1, -2, 1, 0], [0, 4, 0, -5, 0, 1]]
_G = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]  # in 24ths
_A = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
_PATCH, _KERNEL, _OUTPUT = (
    torch.from_numpy(np.kron(rows, rows) / unit**2).float() for rows, unit in ((_B, 1), (_G, 24), (_A, 1))
)
_FEWEST_CHANNELS, _SMALLEST_SIDE = 64, 16  # below these, the transforms cost more than they save
_PIXELS_AT_ONCE = 2048  # more fall out of the processor's cache


def use_winograd(network: nn.Module) -> None:
    """Change the layers in place. They keep their weights, and can still be trained."""
    for layer in network.modules():
        if type(layer) is nn.Conv2d and min(layer.weight.shape[:2]) >= _FEWEST_CHANNELS:
            form = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups
            if form == ((3, 3), (1, 1), (1, 1), (1, 1), 1) and layer.padding_mode == "zeros":
                layer.__class__ = _Winograd


class _Winograd(nn.Conv2d):
    _transformed: dict[bool, Tensor]
    _state: tuple[int, int] | None = None

    def forward(self, input: Tensor) -> Tensor:
        tiles = all(side >= _SMALLEST_SIDE and side % 4 == 0 for side in input.shape[2:])
        if not (tiles and input.is_cpu and input.dtype == torch.float32):
            return super().forward(input)
        turned = self._kernels(turned=True) if input.requires_grad and torch.is_grad_enabled() else None
        output: Tensor = _Convolve.apply(input, self._kernels(turned=False), turned)
        if self.weight.requires_grad:
            output = output + _WeightGradient.apply(self.weight, input.detach())
        return output if self.bias is None else output.add_(self.bias.view(-1, 1, 1))

    def _kernels(self, turned: bool) -> Tensor:
        """36 × inputs × outputs. The input's gradient is a convolution too, by the kernels turned round."""
        if self._state != (state := (self.weight.data_ptr(), self.weight._version)):
            self._state, self._transformed = state, {}
        if turned not in self._transformed:
            taps = self.weight.detach().permute((2, 3, 0, 1) if turned else (2, 3, 1, 0))
            matrix = _KERNEL.flip(1) if turned else _KERNEL
            self._transformed[turned] = (matrix @ taps.reshape(9, -1)).view(36, *taps.shape[2:])
        return self._transformed[turned]


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, kernels: Tensor, turned: Tensor | None) -> Tensor:
        context.turned = turned
        return _convolve(images, kernels)

    @staticmethod
    def backward(context: Any, *slopes: Tensor) -> tuple[Tensor, None, None]:
        return _convolve(slopes[0], context.turned), None, None


class _WeightGradient(torch.autograd.Function):
    """Zeros, in a node of their own, which a backward pass that wants only the input's gradient skips."""

    @staticmethod
    def forward(context: Any, weight: Tensor, images: Tensor) -> Tensor:
        context.save_for_backward(images)
        return weight.new_zeros(()).expand(len(images), len(weight), *images.shape[2:])

    @staticmethod
    def backward(context: Any, *slopes: Tensor) -> tuple[Tensor, None]:
        (images,), (slope,) = context.saved_tensors, slopes
        return conv2d_weight(images, (slope.shape[1], images.shape[1], 3, 3), slope, padding=1), None


def _convolve(images: Tensor, kernels: Tensor) -> Tensor:
    (count, channels, height, width), outputs = images.shape, kernels.shape[2]
    result = torch.empty(count, outputs, height, width, memory_format=torch.channels_last, device="cpu")
    at_once, rows = (max(1, _PIXELS_AT_ONCE // pixels) for pixels in (height * width, 4 * width))
    for part, place in zip(images.split(at_once), result.split(at_once), strict=True):
        patches = F.pad(part.movedim(1, 3), (0, 0, 1, 1, 1, 1)).unfold(1, 6, 4).unfold(2, 6, 4)
        tiled = place.movedim(1, 3).view(-1, height // 4, 4, width // 4, 4, outputs)
        for band, target in zip(patches.split(rows, 1), tiled.split(rows, 1), strict=True):
            spectra = _PATCH @ band.permute(4, 5, 0, 1, 2, 3).reshape(36, -1)
            tiles = _OUTPUT @ (spectra.view(36, -1, channels) @ kernels).view(36, -1)
            target.copy_(tiles.view(4, 4, *band.shape[:3], outputs).permute(2, 3, 0, 4, 1, 5))
    return result
