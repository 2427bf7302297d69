"""The tuned path: rewrites that make a model faster, each kept only if its outputs and gradients stay."""

import copy
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from ..core.errors import describe
from .foreign import Foreign, Function
from .kernels import ON_ONEDNN, convolved_linear, plain_attention
from .model import Model
from .strided import faster_form

log = logging.getLogger(__name__)

Module = TypeVar("Module", bound=nn.Module)
Tuning = list[str]
"""The names of the rewrites that a model keeps."""

# The largest error allowed in the outputs, relative to their spread, and the least cosine of the gradients.
_TOLERANCE = {torch.float32: (1e-3, 0.99), torch.bfloat16: (0.1, 0.7)}
_ALONE = "one image at a time"


def tune(
    model: Model, photos: Tensor, known: Tuning | None = None, enabled: bool = True
) -> tuple[Model, Tuning]:
    """The model made as fast as float32 allows, as victims judge. A `known` choice is not tried again."""
    model.eval().requires_grad_(False)
    # Where a model rounds, the last bit of a sum can move a whole step.
    enabled = enabled and not model.passage and not isinstance(model.module, Foreign)
    if enabled and model.mean.is_cpu:
        model.kernels = convolved_linear
    if not (model.rewritable or isinstance(model.module, Function)):
        return model, []
    if known is not None:
        return _rewritten(model, known, photos), known
    photos, enabled = torch.cat([photos, 1 - photos])[:2], enabled and model.access == "gradients"
    folds = any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules())
    expected = _Behaviour.of(model, photos.split(1), with_gradient=folds and enabled)
    candidates = [["fold", "channels-last"], ["fold"], ["channels-last"]] if folds else [["channels-last"]]
    for names in candidates if enabled else ():
        if tuned := _attempt(model, names, photos, expected):
            return tuned, names
    # If even the untouched model disagrees, and is not random, its outputs depend on the rest of the batch.
    together, again = (_Behaviour.of(model, [photos], with_gradient=False) for _ in range(2))
    mixes = again.matches(together, model.dtype) and not together.matches(
        expected._replace(gradient=None), model.dtype
    )
    return _rewritten(model, [_ALONE] * mixes, photos), [_ALONE] * mixes


def tune_for_gradients(
    model: Model, photos: Tensor, dtype: torch.dtype, known: Tuning | None = None, enabled: bool = True
) -> tuple[Model, Tuning]:
    """A copy of a tuned model for attacks to differentiate, in `dtype` if it stays faithful there."""
    if known is not None:
        return _rewritten(model, known, photos), known
    if model.access != "gradients" or model.passage or isinstance(model.module, Foreign):
        return model, []
    faster = ["unstride"] * (enabled and model.rewritable and any(map(faster_form, model.modules())))
    candidates = [[*faster, "bfloat16"]] * (dtype != model.dtype == torch.float32) + [faster] * bool(faster)
    if not candidates:
        return model, []
    expected = _Behaviour.of(model, [photos[:1]], with_gradient=True)
    for names in candidates:
        if tuned := _attempt(model, names, photos[:1], expected):
            return tuned, names
        if "bfloat16" in names:
            log.warning("A surrogate's outputs or gradients change in bfloat16, so it runs in float32.")
    return model, []


def tune_prior(prior: Module, device: torch.device, dtype: torch.dtype) -> Module:
    return prior.eval().requires_grad_(False).to(device, dtype).to(memory_format=torch.channels_last)


class _Behaviour(NamedTuple):
    outputs: Tensor
    gradient: Tensor | None
    """Of a fixed mixture of the outputs."""

    @classmethod
    def of(cls, model: Model, batches: Sequence[Tensor], with_gradient: bool) -> "_Behaviour":
        with_gradient = with_gradient and model.access == "gradients"
        inputs = [each.detach().requires_grad_(with_gradient) for each in batches]
        with torch.set_grad_enabled(with_gradient):
            outputs = torch.cat([model(each) for each in inputs]).nan_to_num(neginf=0)
            if not outputs.requires_grad:
                return cls(outputs, None)
            mixed = outputs * torch.arange(outputs.shape[-1], device=outputs.device).cos()
            slopes = torch.autograd.grad(mixed.sum(), inputs, materialize_grads=True)
        return cls(outputs.detach(), torch.cat(slopes).flatten())

    def matches(self, expected: "_Behaviour", dtype: torch.dtype) -> bool:
        error, cosine = _TOLERANCE[dtype]
        if (
            not (self.outputs - expected.outputs).norm()
            <= error * (expected.outputs - expected.outputs.mean()).norm()
        ):
            return False
        ours, theirs = self.gradient, expected.gradient
        if ours is None or theirs is None:
            return ours is theirs
        return bool(ours @ theirs >= cosine * ours.norm() * theirs.norm() and ours.any() == theirs.any())


def _attempt(model: Model, names: Tuning, photos: Tensor, expected: _Behaviour) -> Model | None:
    try:
        tuned = _rewritten(model, names, photos)
        found = _Behaviour.of(tuned, [photos], with_gradient=expected.gradient is not None)
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        # A user's module may fail in any way under a rewrite: `view` on channels-last is the usual one.
        log.debug("It cannot take %s. %s", " and ".join(names), describe(error))
        return None
    return tuned if found.matches(expected, tuned.dtype) else None


@torch.no_grad()
def _rewritten(model: Model, names: Tuning, photos: Tensor) -> Model:
    rewrites: dict[str, Callable[[Model, Tensor], None]] = {
        "fold": _fold_batch_norm,
        "channels-last": _channels_last,
        "unstride": _unstride,
        "bfloat16": _bfloat16,
        _ALONE: lambda model, images: setattr(model, "one_at_a_time", True),
    }
    model = copy.deepcopy(model) if set(names) - {_ALONE} else model
    for name in names:
        rewrites[name](model, photos)
    return model.eval().requires_grad_(False)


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
