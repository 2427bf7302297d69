"""The contract that every attack, defense and victim must keep, checked on small stand-in models."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core.errors import HarnessError, describe
from ..core.rounding import check_batch, extremes, problem
from ..defending.chain import Decision, Guarded
from ..engine.loader import Loader
from ..models.classifier import Classifier
from ..models.hardware import Hardware
from ..pixels import gradient
from ..planning.objects import component_of
from ..planning.request import parse_sweeps
from ..planning.settings import Configurator, Setting
from ..registry import Attack, Component, Defense, load_plugins, named
from .stand_ins import IMAGES, StandInPrior, stand_in_batch, stand_in_surrogate

_FITTING_IMAGES = 40
_HALF_A_LEVEL = 0.5 / 255


class Finding(NamedTuple):
    rule: str
    problem: str | None


class _Broken(Exception):
    pass


def check(name: Any, *, plugin: Sequence[str | Path] = (), set: Any = ()) -> list[Finding]:
    """Do what `harness check` does, and return each rule with what breaks it, or None.

    In place of a name it takes an attack's function, a decorated function, or a module.
    """
    load_plugins(map(Path, [plugin] if isinstance(plugin, str | Path) else plugin))
    components = named(name) if isinstance(name, str) else [component_of(name)]
    return [each for component in components for each in check_contract(component, parse_sweeps(set))]


def check_contract(component: Component, sweeps: Mapping[str, list[Any]] | None = None) -> list[Finding]:
    """Each rule, with what breaks it if anything does."""
    if component.kind not in ("attack", "defense", "victim"):
        raise HarnessError(
            f"{component.name} is a {component.kind}. Attacks, defenses and victims can be checked."
        )
    configurator = Configurator(sweeps or {}, "small", with_priors=False)
    # A detector is fitted to the stand-in model here, so its file is not read.
    is_detector = isinstance(component, Defense) and component.fit and component.positional > 2
    settings = configurator.settings(component, **({"weights": Path(__file__)} if is_detector else {}))
    configurator.check_all_used()
    findings = []
    for setting in settings:
        for rule, holds in _victim_rules(setting) if component.kind == "victim" else _image_rules(setting):
            try:
                holds()
                findings.append(Finding(rule, None))
            except Exception as error:
                findings.append(Finding(rule, str(error) if isinstance(error, _Broken) else describe(error)))
    return findings


Rules = Iterator[tuple[str, Callable[[], object]]]


def _image_rules(setting: Setting) -> Rules:
    component = setting.component
    if not isinstance(component, Attack):
        yield from _Subject(setting, targeted=False).rules()
        return
    for goal in component.goals:
        yield from (
            (f"{rule} ({goal})", holds) for rule, holds in _Subject(setting, goal == "targeted").rules()
        )


class _Subject:
    """An attack or a defense, with everything that it is called with."""

    def __init__(self, setting: Setting, targeted: bool) -> None:
        self.component = setting.component
        self._norm = setting.norm
        self.batch = stand_in_batch(targeted)
        self.surrogate = stand_in_surrogate()
        self.models = nn.ModuleDict({"surrogate": self.surrogate, "prior": StandInPrior()})
        self.arguments: dict[str, Any] = Loader(Hardware.choose("cpu", "fp32")).arguments(setting) | {
            name: self.models["prior"]
            for name, parameter in self.component.parameters.items()
            if parameter.is_prior
        }
        self.batch_size = getattr(self.component, "batch_size", None) or IMAGES
        self._fitted: dict[str, Tensor] = {}
        if (
            fit := self.component.fit
            if isinstance(self.component, Defense) and self.component.positional > 2
            else None
        ):
            self._fitted = fit.function(
                stand_in_batch(count=_FITTING_IMAGES), self.surrogate, **fit.defaults_under("small")
            )
        self._first: Tensor | None = None
        self._touched: set[str] = set()

    def rules(self) -> Rules:
        yield "gives valid images" + (", within the budget" if self._bounded else ""), self._valid
        yield (
            "repeats under one seed",
            lambda: _same(self._made(self.batch_size), self.first, "Draw from the given rng."),
        )
        yield (
            "ignores its batch mates",
            lambda: _same(self._made(1), self.first, "An image changed with its batch."),
        )
        yield "leaves its inputs and models as they were", self._untouched

    @property
    def _bounded(self) -> bool:
        return self._norm is not None

    @property
    def first(self) -> Tensor:
        if self._first is None:
            self._first = self._made(self.batch_size)
        return self._first

    def _valid(self) -> None:
        epsilon = self.arguments["epsilon"] if self._norm else 0
        for bounds in extremes(self.first, self.batch.images, self._norm).tolist():
            if cause := problem(bounds, self._norm, epsilon):
                raise _Broken(f"{cause.capitalize()}.")

    def _untouched(self) -> None:
        if self._touched:
            raise _Broken(f"It changed {' and '.join(sorted(self._touched))}.")

    def _made(self, size: int) -> Tensor:
        return torch.cat([self._call(slice(start, start + size)) for start in range(0, IMAGES, size)])

    def _call(self, rows: slice) -> Tensor:
        whole, before = self.batch, _snapshot(self.models)
        batch = copy.deepcopy(whole)[rows]
        if isinstance(self.component, Attack):
            inputs = [batch, self.models["surrogate"]][: self.component.positional]
        else:
            victim = Guarded(self.surrogate, self.surrogate.task, self._fitted)
            inputs = [batch.images, batch.rng, victim][: self.component.positional]
        proposed = self.component.function(*inputs, **self.arguments)
        if not (batch.images.equal(whole.images[rows]) and batch.labels.equal(whole.labels[rows])):
            self._touched.add("the batch")
        if _snapshot(self.models) != before:
            self._touched.add("a model's weights, mode or hooks")
        if isinstance(proposed, Decision):
            # As one-pixel images of probabilities, a wrapper's answers come under the same rules.
            parts = [
                proposed.scores.softmax(1),
                *(each.float().sigmoid()[:, None] for each in proposed[1:] if each is not None),
            ]
            return torch.cat(parts, dim=1).detach()[..., None, None]
        return check_batch(proposed, batch.images, same_size=isinstance(self.component, Attack))


def _victim_rules(setting: Setting) -> Rules:
    model = Loader(Hardware.choose("cpu", "fp32")).victim(setting)
    batch = stand_in_batch()[:2]
    images = batch.images

    def differentiable() -> None:
        if isinstance(model, Classifier):
            own = replace(batch, labels=model(images).argmax(1))
            slope = gradient(lambda x: model.task.loss(model(x), own), images)
        else:
            slope = gradient(lambda x: model(x).square(), images)
        if not (slope.isfinite().all() and slope.flatten(1).any(1).all()):
            raise _Broken("Its gradient is zero or not finite, so it cannot be a surrogate.")

    def finite() -> None:
        if not model(images).isfinite().all():
            raise _Broken("Some are NaN or infinite.")

    yield "gives finite outputs", finite
    yield "repeats", lambda: _same(model(images), model(images), "Its outputs are random.")
    if model.access == "gradients":
        yield (
            "has gradients" + (f", straight through {model.passage.obstacle}" if model.passage else ""),
            differentiable,
        )


def _same(first: Tensor, second: Tensor, advice: str) -> None:
    if differing := int(((first - second).abs() > _HALF_A_LEVEL).sum()):
        raise _Broken(f"{differing} of {first.numel()} values differ. {advice}")


def _snapshot(models: nn.Module) -> list[object]:
    layers = [
        (each.training, len(each._forward_hooks), len(each._forward_pre_hooks)) for each in models.modules()
    ]
    return [
        *layers,
        *((weight.requires_grad, weight.detach().numpy().tobytes()) for weight in models.parameters()),
    ]
