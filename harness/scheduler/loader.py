"""Loading the models that jobs need, and keeping recent ones while memory allows."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import nn

from ..diffusion.prior import Prior
from ..errors import HarnessError, Unusable, describe
from ..keys import digest
from ..models.classes import match_classes
from ..models.classifier import Classifier
from ..models.hardware import Hardware
from ..models.surrogate import Surrogate
from ..models.tuning import tune, tune_for_gradients, tune_prior
from .settings import Setting

Module = TypeVar("Module", bound=nn.Module)


class Loader:
    def __init__(self, hardware: Hardware, classes: Sequence[str] | None) -> None:
        self.hardware = hardware
        self._classes = classes
        self._cache: dict[tuple[object, ...], _Loaded] = {}
        self._states: dict[Setting, str] = {}

    def victim(self, setting: Setting) -> Classifier:
        def load() -> Classifier:
            with _loading(setting.name):
                model = setting.component.function(**self.arguments(setting))
                if not isinstance(model, Classifier):
                    raise Unusable(f"It must return a harness.Classifier, not a {type(model).__name__}.")
                if not setting.checkpoints:
                    state = _state_digest(model)
                    if self._states.setdefault(setting, state) != state:
                        raise Unusable("Its weights changed during the run.")
                model = tune(model.to(self.hardware.device, torch.float32))
                match_classes(model, self._classes)
                return model

        return self._cached(("victim", setting), load)

    def state(self, setting: Setting) -> str:
        """A digest of the weights of a victim that names no checkpoint."""
        if setting not in self._states:
            self.victim(setting)
        return self._states[setting]

    def surrogate(self, members: tuple[Setting, ...]) -> Surrogate:
        def load() -> Surrogate:
            models = [
                tune_for_gradients(self.victim(each), self.hardware.dtype, each.name) for each in members
            ]
            if len({len(model.classes or ()) for model in models}) > 1:
                raise HarnessError(
                    f"The ensemble {'+'.join(each.name for each in members)} mixes different classes."
                )
            return Surrogate(models)

        return self._cached(("surrogate", *members), load)

    def prior(self, setting: Setting) -> Prior:
        def load() -> Prior:
            with _loading(setting.name):
                prior = setting.component.function(**self.arguments(setting))
            return tune_prior(prior, self.hardware.device, self.hardware.dtype)

        return self._cached(("prior", setting.key), load)

    def metric(self, network: type[nn.Module]) -> nn.Module:
        def load() -> nn.Module:
            with _loading(network.__name__):
                return network().eval().to(self.hardware.device)

        return self._cached(("metric", network), load)

    def arguments(self, setting: Setting) -> dict[str, Any]:
        """What its function is called with: local paths for checkpoints, and loaded priors."""
        paths = {name: checkpoint.fetch() for name, checkpoint in setting.checkpoints.items()}
        return {
            **setting.values,
            **paths,
            **{name: self.prior(prior) for name, prior in setting.priors.items()},
        }

    def _cached(self, key: tuple[object, ...], load: Callable[[], Module]) -> Module:
        if key in self._cache:
            loaded = self._cache.pop(key)
        else:
            while sum(each.size for each in self._cache.values()) > self.hardware.cache_bytes:
                del self._cache[next(iter(self._cache))]
            module = load()
            loaded = _Loaded(module, sum(weight.nbytes for weight in module.parameters()))
        self._cache[key] = loaded  # the most recently used is last
        return cast(Module, loaded.module)


class _Loaded(NamedTuple):
    module: nn.Module
    size: int


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        # Layers that a loader leaves at their initial values must be the same at every load.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            yield
    except Exception as error:
        raise Unusable(f"{name}: {describe(error)[:500]}") from error


def _state_digest(model: Classifier) -> str:
    state = hashlib.sha256()
    for name, tensor in model.state_dict().items():
        if isinstance(tensor, torch.Tensor):
            state.update(name.encode())
            state.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest(state.hexdigest(), model.size, model.classes)
