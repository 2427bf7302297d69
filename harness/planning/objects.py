"""Functions and models that are passed from Python in place of names."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .. import registry
from ..core.errors import HarnessError
from ..models.describer import Describer
from ..models.embedder import Embedder
from ..models.wrapping import as_model
from ..registry import Attack, Component, Kind, Victim
from ..registry.code import Code
from ..registry.decorators import check_signature

_KINDS: dict[str, Kind] = {"attack": "attack", "victims": "victim", "surrogate": "victim"}


def name_objects(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options with a name in place of each object, and the objects' components under "objects".

    A mapping gives names of the user's choice: `{"before": old, "after": new}`.
    """
    named, objects = dict(options), dict(options.get("objects", {}))
    names: dict[int, str] = {}

    def name_of(kind: Kind, thing: Any, chosen: str | None) -> str:
        if isinstance(thing, str) and not chosen:
            return thing
        if id(thing) not in names:
            component = _component(kind, thing)
            if chosen or registry.everything(kind).get(component.name) is not component:
                taken = {*registry.everything(kind), *registry.groups(), *registry.attack_groups()}
                component = replace(component, name=_free(chosen or component.name, taken, {*objects}))
            objects[component.name], names[id(thing)] = component, component.name
        return names[id(thing)]

    for option, kind in _KINDS.items():
        if (given := options.get(option)) is not None:
            things = given if isinstance(given, list | tuple) else [given]
            pairs = given.items() if isinstance(given, Mapping) else [(None, each) for each in things]
            named[option] = [name_of(kind, thing, chosen) for chosen, thing in pairs]
    if named.get("surrogate") is None:
        # The default surrogate knows ImageNet, which someone's own model seldom does.
        named["surrogate"] = [name for name in named.get("victims") or () if name in objects][:1] or None
    return named | {"objects": objects}


def component_of(thing: Any) -> Component:
    """Where nothing says what it is, a function is an attack unless it was registered as something else."""
    registered = _registered("defense", thing) or _registered("victim", thing)
    return registered or _component("attack" if inspect.isfunction(thing) else "victim", thing)


def _registered(kind: Kind, function: object) -> Component | None:
    return next((each for each in registry.everything(kind).values() if each.function is function), None)


def _component(kind: Kind, thing: Any) -> Component:
    if isinstance(thing, str):
        return registry.find(kind, thing)
    if registered := _registered(kind, thing):
        return registered
    name = getattr(thing, "__name__", type(getattr(thing, "module", thing)).__name__)
    if kind == "victim":
        return _victim(name, thing)
    if not inspect.isfunction(thing):
        raise HarnessError(f"An attack is a name or a function, not a {type(thing).__name__}.")
    check_signature("attack", name, thing)
    # It may read any variable of its script, so its code does not say what it computes.
    return Attack(kind="attack", name=name, function=thing, code=Code(None))


def _victim(name: str, thing: Any) -> Victim:
    model = as_model(thing)
    code = Code.of(as_model) if model.fingerprint() else Code(None)
    return Victim(
        kind="victim",
        name=name,
        function=lambda: as_model(thing),
        code=code,
        pairs=isinstance(model, Embedder),
        describes=isinstance(model, Describer),
    )


def _free(wanted: str, reserved: set[str], taken: set[str]) -> str:
    name = re.sub(r"[^\w.-]+", "-", wanted.lower()).strip("-") or "mine"
    name = f"my-{name}" if name in {*reserved, "all"} else name
    return next(
        each for n in range(len(taken) + 1) if (each := f"{name}-{n + 1}" if n else name) not in taken
    )
