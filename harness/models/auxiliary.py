"""Networks that an attack or a defense loads for itself. It is called for every batch, so they are kept."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import TypeVar, cast

import torch
from torch import nn

from ..core.errors import HarnessError, describe
from .checkpoints import explain, load_weights
from .winograd import use_winograd

Network = TypeVar("Network", bound=nn.Module)


def loaded(build: Callable[[], Network], file: Path, device: torch.device) -> Network:
    """The network with the file's state dict."""
    return cast(Network, _kept(build, True, file, file.stat().st_mtime_ns, device))


def opened(read: Callable[[Path], Network], path: Path, device: torch.device) -> Network:
    """The same for one that reads its own file or folder."""
    return cast(Network, _kept(read, False, path, path.stat().st_mtime_ns, device))


@lru_cache(maxsize=4)
def _kept(
    make: Callable[..., nn.Module], is_empty: bool, path: Path, version: int, device: torch.device
) -> nn.Module:
    try:
        network = load_weights(make(), path) if is_empty else make(path)
    except (HarnessError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = f"{path} does not hold weights for {make.__name__}. {describe(error)[:200]}"
        raise HarnessError(explain(error, [path]) or cause) from error
    if is_empty:  # one of ours, which is known to take it
        use_winograd(network)
    return network.eval().requires_grad_(False).to(device).to(memory_format=torch.channels_last)
