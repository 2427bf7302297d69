"""Attacks, victims, defenses, priors and datasets by name. Built-ins register as any plugin does."""

from .components import (
    Attack,
    Component,
    Defense,
    Kind,
    Victim,
    attack_groups,
    everything,
    find,
    groups,
    named,
)
from .decorators import Details, attack, dataset, defense, prior, victim
from .plugins import load_plugins

__all__ = [
    "Attack",
    "Component",
    "Defense",
    "Details",
    "Kind",
    "Victim",
    "attack",
    "attack_groups",
    "dataset",
    "defense",
    "everything",
    "find",
    "groups",
    "load_plugins",
    "named",
    "prior",
    "victim",
]
