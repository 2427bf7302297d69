"""How many images go through a stage at once, and which victims fit in memory together."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core.keys import digest
from ..models.model import Model
from ..pixels import gradient
from ..planning.plan import Method, Plan
from ..planning.settings import Setting
from .loader import Loader, weight_bytes
from .pipeline import Backend

# The hardware's own batch size is for a ResNet-50 at 224 pixels.
_USUAL_PIXELS, _USUAL_ACTIVATIONS = 224 * 224, 32 * 10**6
_MOST_IMAGES = 256
_FEWEST_BATCHES_TO_SEARCH = 32
_POOL_IMAGES, _POOL_BATCHES, _POOL_VALUES = 1024, 8, 2**25
_SECONDS_A_BATCH = 180
_SLOW = 10**14  # in bytes of weights × pixels, about six times ViT-B/16


class Footprint(NamedTuple):
    bytes: int
    pixels: int
    """That its network takes, if it resizes."""
    activations: int
    """For one image."""

    @property
    def is_slow(self) -> bool:
        return self.bytes * self.pixels > _SLOW

    @classmethod
    def of(cls, model: Model, photo: Tensor) -> "Footprint":
        sizes: list[int] = []

        def count(layer: nn.Module, inputs: Any, output: object) -> None:
            sizes.append(output.numel() if isinstance(output, Tensor) else 0)

        layers = [each for each in model.modules() if not any(each.children())]
        if not model.rewritable or any(isinstance(each, torch.jit.ScriptModule) for each in layers):
            sizes.append(_USUAL_ACTIVATIONS * (model.access == "gradients"))
        else:
            with ExitStack() as hooks, torch.no_grad():
                for layer in layers:
                    hooks.enter_context(layer.register_forward_hook(count))
                model(photo)
        return cls(weight_bytes(model), math.prod(model.size or ()), sum(sizes))


class Sizes:
    def __init__(self, plan: Plan, backend: Backend, footprints: Mapping[Setting, Footprint]) -> None:
        self._plan, self._backend, self._footprints = plan, backend, footprints
        self._choices, self._given = backend.loader.facts.choices, plan.request.batch_size

    def usual(self, settings: Iterable[Setting]) -> int:
        """The hardware's batch size, and more where images and models are small."""
        usual, pixels, activations = self._plan.hardware.batch_size, math.prod(self._plan.selection.shape), 1
        for setting in settings:
            # Nothing is known of the networks that an attack or a defense brings.
            brought = _USUAL_ACTIVATIONS * bool(setting.priors or setting.checkpoints)
            footprint = self._footprints.get(setting, Footprint(0, 0, brought))
            pixels, activations = max(pixels, footprint.pixels), activations + footprint.activations
        factor = max(min(_USUAL_PIXELS / pixels, _USUAL_ACTIVATIONS / activations), 1)
        return self._given or min(usual * 2 ** int(math.log2(factor)), max(usual, _MOST_IMAGES))

    def of_attack(self, method: Method) -> tuple[int, int]:
        """The images that it is given at once, and those that the device takes at once."""
        capacity = self.usual([method.attack, *method.surrogate, *method.against.parts])
        if self._plan.hardware.device.type == "cpu" and any(
            self._footprints[each].is_slow for each in method.surrogate
        ):
            capacity = self._given or 1  # one image fills the cores, and each takes a gigabyte or more
        key = self._key("batch size", *map(self._backend.loader.identity, method.surrogate))
        is_long = len(self._plan.selection.samples) >= _FEWEST_BATCHES_TO_SEARCH * capacity
        if method.surrogate and not (self._given or self.is_slow(method)):
            if is_long and key not in self._choices:
                self._choices[key] = self._backend.call(_fastest, method.surrogate, capacity)
            capacity = self._choices.get(key, capacity)
        size = capacity
        if method.spec.pools:
            size = max(
                size,
                min(
                    _POOL_IMAGES,
                    _POOL_BATCHES * size,
                    _POOL_VALUES // (3 * math.prod(self._plan.selection.shape)),
                ),
            )
        if seconds := self._choices.get(self.pace_key(method)):
            size = min(size, self._given or max(int(_SECONDS_A_BATCH / seconds), 1))
        return min(size, method.spec.batch_size or size), capacity

    def is_slow(self, method: Method) -> bool:
        """If so, one image is timed first, so that a batch takes minutes at most."""
        return any(each.priors for each in (method.attack, *method.against.parts)) and not self._given

    def pace_key(self, method: Method) -> str:
        return self._key(
            "pace", *(each.key for each in (method.attack, *method.surrogate, *method.against.parts))
        )

    def _key(self, *parts: str) -> str:
        return digest(
            parts, self._plan.hardware.name, self._plan.hardware.precision, self._plan.selection.shape
        )

    def groups(self, victims: Iterable[Setting]) -> list[list[Setting]]:
        """The smallest first, and each slow one alone, since a table should start to fill early."""
        groups: list[list[Setting]] = []
        room, footprints = -1, self._footprints
        for victim in sorted(victims, key=lambda each: (footprints[each].is_slow, footprints[each].bytes)):
            if footprints[victim].bytes > room or footprints[victim].is_slow:
                groups.append([])
                room = self._plan.hardware.cache_bytes // 2
            groups[-1].append(victim)
            room -= footprints[victim].bytes
        return groups


def _fastest(loader: Loader, members: Sequence[Setting], size: int) -> int:
    """Double the batch for as long as that is clearly faster, and fits."""
    surrogate, photo = loader.surrogate(tuple(members)), loader.photos()[:1]
    if any(each.access != "gradients" or not each.rewritable for each in surrogate.models):
        return size

    def seconds_an_image(count: int) -> float:
        times = []
        for _ in range(2):  # the first pass chooses kernels
            started = time.perf_counter()
            try:
                gradient(surrogate, photo.repeat(count, 1, 1, 1))
            except torch.OutOfMemoryError:
                return math.inf
            loader.hardware.synchronise()
            times.append((time.perf_counter() - started) / count)
        return min(times)

    best, most = seconds_an_image(size), 8 * size
    while size < most and (doubled := seconds_an_image(2 * size)) < 0.85 * best:
        size, best = 2 * size, doubled
    return size
