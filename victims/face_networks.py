"""IR152, IRSE50 and MobileFace, for 112-pixel faces. The layer names are those of their checkpoints."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F


def ir152() -> nn.Module:
    return _improved_resnet((3, 8, 36, 3), excite=False)


def irse50() -> nn.Module:
    return _improved_resnet((3, 4, 14, 3), excite=True).append(_UnitLength())


def mobileface() -> nn.Module:
    return _named(
        conv1=_unit(3, 64, 3, stride=2),
        conv2_dw=_unit(64, 64, 3, groups=64),
        conv_23=_bottleneck(64, 128, 64, stride=2),
        conv_3=_stage(4, 64, 128),
        conv_34=_bottleneck(64, 256, 128, stride=2),
        conv_4=_stage(6, 128, 256),
        conv_45=_bottleneck(128, 512, 128, stride=2),
        conv_5=_stage(2, 128, 256),
        conv_6_sep=_unit(128, 512, 1),
        conv_6_dw=_named(conv=nn.Conv2d(512, 512, 7, groups=512, bias=False), bn=nn.BatchNorm2d(512)),
        flatten=nn.Flatten(),
        linear=nn.Linear(512, 512, bias=False),
        bn=nn.BatchNorm1d(512),
        normalise=_UnitLength(),
    )


def _improved_resnet(depths: Sequence[int], excite: bool) -> nn.Sequential:
    units, before = [], 64
    for depth, width in zip(depths, (64, 128, 256, 512), strict=True):
        units += [
            _Residual(width if index else before, width, 1 if index else 2, excite) for index in range(depth)
        ]
        before = width
    return _named(
        input_layer=nn.Sequential(_convolution(3, 64, 3), nn.BatchNorm2d(64), nn.PReLU(64)),
        body=nn.Sequential(*units),
        output_layer=nn.Sequential(
            nn.BatchNorm2d(512), nn.Dropout(), nn.Flatten(), nn.Linear(512 * 7 * 7, 512), nn.BatchNorm1d(512)
        ),
    )


class _Residual(nn.Module):
    def __init__(self, before: int, width: int, stride: int, excite: bool) -> None:
        super().__init__()
        projection = nn.Sequential(_convolution(before, width, 1, stride), nn.BatchNorm2d(width))
        self.shortcut_layer = nn.MaxPool2d(1, stride) if before == width else projection
        self.res_layer = nn.Sequential(
            nn.BatchNorm2d(before),
            _convolution(before, width, 3),
            nn.PReLU(width),
            _convolution(width, width, 3, stride),
            nn.BatchNorm2d(width),
            _Excitation(width) if excite else nn.Identity(),
        )

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.res_layer(x) + self.shortcut_layer(x)
        return total


class _Excitation(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = _convolution(width, width // 16, 1), _convolution(width // 16, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x * F.sigmoid(self.fc2(self.fc1(x.mean((2, 3), keepdim=True)).relu()))


class _Skipped(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        change = x
        for layer in self:
            change = layer(change)
        return x + change


class _UnitLength(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x)


def _stage(count: int, width: int, middle: int) -> nn.Module:
    blocks = (_Skipped(OrderedDict(_bottleneck(width, middle, width).named_children())) for _ in range(count))
    return _named(model=nn.Sequential(*blocks))


def _bottleneck(before: int, middle: int, after: int, stride: int = 1) -> nn.Module:
    project = _named(conv=_convolution(middle, after, 1), bn=nn.BatchNorm2d(after))
    return _named(
        conv=_unit(before, middle, 1), conv_dw=_unit(middle, middle, 3, stride, middle), project=project
    )


def _unit(before: int, after: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Module:
    return _named(
        conv=_convolution(before, after, kernel, stride, groups),
        bn=nn.BatchNorm2d(after),
        prelu=nn.PReLU(after),
    )


def _convolution(before: int, after: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Module:
    return nn.Conv2d(before, after, kernel, stride, kernel // 2, groups=groups, bias=False)


def _named(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))
