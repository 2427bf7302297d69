"""Attention as two matrix products. On a CPU in bfloat16 that is twice as fast as the fused kernel."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_MOST_TOKENS = 512  # beyond this the probabilities fall out of the processor's cache


class PlainAttention(TorchFunctionMode):
    """Every library calls the same function for attention, so it is replaced there and not layer by layer."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        chosen = _attend if function is F.scaled_dot_product_attention else function
        return chosen(*args, **kwargs or {})


def _attend(query: Tensor, key: Tensor, value: Tensor, *more: Any, **options: Any) -> Tensor:
    unusual = more or any(torch.is_tensor(each) or each for name, each in options.items() if name != "scale")
    if unusual or not query.is_cpu or query.dtype != torch.bfloat16 or key.shape[-2] > _MOST_TOKENS:
        return F.scaled_dot_product_attention(query, key, value, *more, **options)
    scale: float = options.get("scale") or query.shape[-1] ** -0.5
    return ((scale * query) @ key.mT).softmax(-1) @ value
