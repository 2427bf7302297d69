"""The tuned execution path: rewrites that make a model faster, each kept only if its outputs stay."""

import copy
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from ..diffusion.prior import Prior
from ..pixels import resize
from .kernels import ON_ONEDNN, convolved_linear, plain_attention
from .model import Model
from .strided import faster_form

log = logging.getLogger(__name__)

Rewrite = Callable[[Model, Tensor], None]

# The largest error allowed, relative to the spread of the original's outputs.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.15}


def tune(model: Model) -> Model:
    """The model frozen and made as fast as float32 allows. Victims judge like this."""
    model.eval().requires_grad_(False)
    if model.mean.is_cpu:
        model.kernels = convolved_linear
    if not model.rewritable:
        return model
    images = probe(model)
    with torch.no_grad():
        expected = torch.cat([model(image) for image in images.split(1)])
    rewrites = (_fold_batch_norm, _channels_last)
    for count in range(len(rewrites), 0, -1):
        for chosen in combinations(rewrites, count):
            if tuned := _attempt(model, chosen, images, expected):
                return tuned
    with torch.no_grad():
        # If even the untouched model disagrees, its outputs depend on the rest of the batch.
        model.one_at_a_time = not _agrees(model(images), expected, model.dtype)
    return model


def tune_for_gradients(model: Model, dtype: torch.dtype, name: str) -> Model:
    """A copy of a tuned model for attacks to differentiate, in `dtype` if it stays faithful there."""
    if model.dtype == torch.bfloat16 or not (model.rewritable or dtype == torch.bfloat16):
        return model  # too large to copy for nothing
    images = probe(model)
    with torch.no_grad():
        expected = model(images)
    if dtype == torch.bfloat16:
        if tuned := _attempt(model, (_unstride, _bfloat16), images, expected):
            return tuned
        log.warning("%s does not keep its outputs in bfloat16, so it runs in float32.", name)
    return _attempt(model, (_unstride,), images, expected) or model


def tune_prior(prior: Prior, device: torch.device, dtype: torch.dtype) -> Prior:
    return prior.eval().requires_grad_(False).to(device, dtype).to(memory_format=torch.channels_last)


def probe(model: Model) -> Tensor:
    """Two fixed images that are smooth, as photos are."""
    blobs = torch.rand(2, 3, 7, 7, generator=torch.Generator().manual_seed(0))
    return resize(blobs, model.size).to(model.mean.device)


def _attempt(model: Model, rewrites: Sequence[Rewrite], images: Tensor, expected: Tensor) -> Model | None:
    # A user's module may fail in any way under a rewrite: `view` on channels-last is the usual one.
    with suppress(Exception), torch.no_grad():
        tuned = copy.deepcopy(model)
        for rewrite in rewrites:
            rewrite(tuned, images)
        if _agrees(tuned.eval().requires_grad_(False)(images), expected, tuned.dtype):
            return tuned
    return None


def _agrees(outputs: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    spread = (expected - expected.mean()).norm()
    return bool((outputs - expected).norm() <= _TOLERANCE[dtype] * spread)


def _fold_batch_norm(model: Model, images: Tensor) -> None:
    """Merge each batch norm into the convolution that feeds it. Watching one pass finds the pairs."""
    calls: Counter[nn.Module] = Counter()
    producers: dict[Tensor, nn.Conv2d] = {}
    pairs: list[tuple[nn.Conv2d, nn.BatchNorm2d]] = []

    def watch(layer: nn.Module, inputs: Any, output: Tensor) -> None:
        calls[layer] += 1
        if isinstance(layer, nn.Conv2d):
            producers[output] = layer
        elif isinstance(layer, nn.BatchNorm2d) and layer.track_running_stats and inputs[0] in producers:
            pairs.append((producers.pop(inputs[0]), layer))

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d | nn.BatchNorm2d):
                hooks.enter_context(layer.register_forward_hook(watch))
        if any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules()):
            model(images[:1])
    replacements: dict[nn.Module, nn.Module] = {}
    for convolution, norm in pairs:
        if calls[convolution] == calls[norm] == 1:
            replacements[convolution] = fuse_conv_bn_eval(convolution, norm)
            replacements[norm] = getattr(norm, "act", nn.Identity())  # timm's norms hold the activation
    _replace(model, replacements)


def _channels_last(model: Model, images: Tensor) -> None:
    model.to(memory_format=torch.channels_last)
    model.layout = torch.channels_last
    for layer in model.modules() if model.mean.is_cpu else ():
        if type(layer) is nn.Conv2d and layer.kernel_size == (1, 1):
            layer.dilation = ON_ONEDNN


def _bfloat16(model: Model, images: Tensor) -> None:
    model.module.to(torch.bfloat16)
    model.dtype = torch.bfloat16
    if model.mean.is_cpu:
        model.kernels = plain_attention


def _unstride(model: Model, images: Tensor) -> None:
    _replace(model, {layer: faster for layer in model.modules() if (faster := faster_form(layer))})


def _replace(model: nn.Module, replacements: dict[nn.Module, nn.Module]) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if child in replacements:
                setattr(parent, name, replacements[child])
