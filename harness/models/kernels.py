"""Faster ways to the same values on a CPU.

Every library calls the same few functions of torch, so they are replaced there and not layer by layer.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

ON_ONEDNN = (2, 2)
"""A dilation for 1×1 kernels. It changes no value, but stops a single thread from turning to MKL."""

_MOST_TOKENS = 512  # beyond this the probabilities fall out of the processor's cache
_FEWEST_ROWS = 128  # fewer do not repay rearranging the weights


def plain_attention() -> TorchFunctionMode:
    """In bfloat16, two matrix products are twice as fast as the fused kernel."""
    return _Replacing(F.scaled_dot_product_attention, _attend)


def convolved_linear() -> TorchFunctionMode:
    """Torch multiplies float32 matrices with MKL, which on AMD has half the speed of a convolution."""
    return _Replacing(F.linear, _linear)


class _Replacing(TorchFunctionMode):
    def __init__(self, slow: Callable[..., Tensor], fast: Callable[..., Tensor]) -> None:
        self._slow, self._fast = slow, fast

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        # `types` names any subclasses of Tensor, such as quantised weights, which have kernels of their own.
        return (self._fast if function is self._slow and not types else function)(*args, **kwargs or {})


def _attend(query: Tensor, key: Tensor, value: Tensor, *more: Any, **options: Any) -> Tensor:
    unusual = more or any(torch.is_tensor(each) or each for name, each in options.items() if name != "scale")
    if unusual or not query.is_cpu or query.dtype != torch.bfloat16 or key.shape[-2] > _MOST_TOKENS:
        return F.scaled_dot_product_attention(query, key, value, *more, **options)
    scale: float = options.get("scale") or query.shape[-1] ** -0.5
    return ((scale * query) @ key.mT).softmax(-1) @ value


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    by_mkl = input.is_cpu and input.dtype == torch.float32 and torch.backends.mkl.is_available()
    dense = (weight.ndim, weight.layout) == (2, torch.strided)
    if not (by_mkl and dense) or input.shape[:-1].numel() < _FEWEST_ROWS:
        return F.linear(input, weight, bias)
    pixels = input.reshape(1, -1, 1, input.shape[-1]).movedim(3, 1)
    output = F.conv2d(pixels, weight[:, :, None, None], bias, dilation=ON_ONEDNN)
    return output.movedim(1, 3).reshape(*input.shape[:-1], -1)
