"""Short names that tell settings apart."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

UNBOUNDED = "unbounded"
_NORMS = {"linf": "L∞", "l2": "L2"}


def value_text(value: object) -> str:
    if isinstance(value, float):
        # Only a value that decimals cannot spell was meant as grey levels.
        levels = value * 255
        return (
            f"{round(levels)}/255"
            if len(repr(value)) > 8 and abs(levels - round(levels)) < 1e-9
            else f"{value:g}"
        )
    return value if isinstance(value, str) else json.dumps(value)


def with_settings(name: str, settings: Mapping[str, object]) -> str:
    listed = ", ".join(f"{key}={value_text(value)}" for key, value in settings.items())
    return f"{name} ({listed})" if listed else name


def scenario(cell: Mapping[Any, Any]) -> str:
    """The dataset and the attacker's goal and knowledge: what results must share to be compared."""
    goals = ("dodging", "impersonation") if cell["task"] == "verification" else ("untargeted", "targeted")
    kinds = (
        kind for kind, key in (("adaptive", "adaptive"), ("generated from noise", "from_noise")) if cell[key]
    )
    return ", ".join([cell["dataset"], goals[bool(cell["targeted"])], *kinds])


def budget(method: Mapping[str, Any]) -> str:
    if method["norm"] is None:
        return UNBOUNDED
    return f"{_NORMS[method['norm']]} {value_text(method['params']['epsilon'])}"


def with_budget(attack: str, budget: str) -> str:
    return attack if budget == UNBOUNDED or "epsilon=" in attack else f"{attack}, {budget}"


def surrogate_label(method: Mapping[str, Any]) -> str | None:
    return (
        "+".join(with_settings(each["name"], each.get("changed", {})) for each in method["members"]) or None
    )


def attack_labels(methods: Sequence[Mapping[str, Any]]) -> list[str]:
    """Each attack's name, with its prior and whatever differs between the settings of that attack."""
    seen: dict[tuple[object, ...], set[str]] = defaultdict(set)
    for method in methods:
        for key, value in _choices(method).items():
            seen[method["name"], method["control"], key].add(repr(value))

    def label(method: Mapping[str, Any]) -> str:
        name, control = method["name"], method["control"]
        shown = {k: v for k, v in _choices(method).items() if k == "prior" or len(seen[name, control, k]) > 1}
        return with_settings(
            name, shown if control in (None, name) else {"of": control.replace("_", "-"), **shown}
        )

    return [label(method) for method in methods]


def _choices(method: Mapping[str, Any]) -> dict[str, Any]:
    return {**method["params"], "seed": method["seed"], "precision": method["precision"]}


def dataset_labels(selections: Sequence[Mapping[str, Any]]) -> list[str]:
    """Each dataset's name, or its path where two share a name, with any unusual way of reading it."""
    sources = Counter(name for name, _ in {(each["dataset"], each["source"]) for each in selections})
    usual = {"offset": 0, "size": 224, "crop": False, "detect_faces": False}
    return [
        with_settings(
            each["source" if sources[each["dataset"]] > 1 else "dataset"],
            {key: each[key] for key, value in usual.items() if each[key] != value},
        )
        for each in selections
    ]
