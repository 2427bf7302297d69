"""An audit from its options to its table: a run in which each victim is attacked as its own surrogate."""

import math
import shlex
from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from .. import registry
from ..analysis.audit_text import shortfalls
from ..analysis.audits import audit_table
from ..analysis.results import Results
from ..core.errors import HarnessError, WorkFailed, unknown
from ..core.text import value_text
from ..core.weights import without_secrets
from ..engine.pipeline import Backends
from ..planning.request import Request, spell_sweeps
from ..registry import Attack, Component
from .run import Confirm, execute, make_plans, raise_failures

OPTIONS = (
    *("attack", "defenses", "limit", "offset", "size", "crop", "whole_faces", "eot", "set", "seed", "preset"),
    *("precision", "device", "batch_size", "workers", "cluster", "allow_low_accuracy", "untuned", "fresh"),
    "plugin",
)
_LEVEL = 1 / 255
_DRAWS = 20
_FEWEST_PIXELS = 8 * 8


class BelowBar(WorkFailed):
    """A robust accuracy is below `fail_under`. `results` holds the audit's table."""

    exit_status = 3


def audit(
    victims: Any,
    dataset: Any,
    *,
    epsilon: Any,
    norm: str = "linf",
    queries: int | None = None,
    fail_under: float | str | None = None,
    html: str | Path | None = None,
    workspace: str | Path | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Do what `harness audit` does, with its options as keywords. One row per victim, defense and budget.

    A victim is a name, a module or any callable, and several are a list, or a mapping from names.
    `html` is a file to write the report to. If images failed, or an accuracy is below `fail_under`,
    WorkFailed is raised once all is stored, with the table as its `results`.
    """
    bar = parse_bar(fail_under)
    results = perform(victims, dataset, epsilon, norm, queries, workspace, options)
    table = audit_table(results)
    if html:
        from ..analysis.audit_page import page

        Path(html).write_text(page(results, bar), "utf-8")
    conclude(results, table, bar)
    return table


def perform(
    victims: Any,
    dataset: Any,
    epsilon: Any,
    norm: str,
    queries: int | None,
    workspace: str | Path | None,
    options: Mapping[str, Any],
    confirm: Confirm = bool,
) -> Results:
    for name in options.keys() - set(OPTIONS):
        raise unknown("option of an audit", name, [*OPTIONS, "epsilon", "norm", "queries", "fail_under"])
    if (norm := str(norm).lower()) not in ("linf", "l2"):
        raise unknown("norm", norm, ["linf", "l2"])
    budgets = _budgets(epsilon, norm)
    given = {name: value for name, value in options.items() if value is not None}
    asked = Request.of({"attack": "race", "eot": _DRAWS, **given, "victims": victims, "dataset": dataset})
    if len(asked.seed) > 1:
        raise HarnessError("An audit takes one --seed.")
    registry.load_plugins(asked.plugin)
    attacks = _attacks(asked, norm)
    settings = _settings(asked, attacks, budgets, norm, queries)
    request = asked.model_copy(update={"attack": list(attacks), "set": settings, "audit": True})
    if norm == "l2" and budgets[-1] ** 2 > _FEWEST_PIXELS:
        _check_diameter(request, budgets[-1], workspace)
    own = {"epsilon": ",".join(map(value_text, budgets)), "norm": norm, "queries": queries}
    return execute([request], workspace, confirm, _command(asked, own, list(given)))


def conclude(results: Results, table: pd.DataFrame, bar: float | None) -> None:
    """Raise unless the audit passes. One with failed images never does."""
    try:
        raise_failures(results)
    except WorkFailed as error:
        raise WorkFailed(str(error), table) from None
    if bar is not None and (short := shortfalls(table, bar)):
        raise BelowBar("\n".join(short), table)


def parse_bar(value: float | str | None) -> float | None:
    """An accuracy from 0 to 1, or a percentage with its sign."""
    if value is None:
        return None
    text = str(value).strip()
    bar = _number(text.removesuffix("%"), "--fail-under") / (100 if text.endswith("%") else 1)
    if not 0 <= bar <= 1:
        hint = f" Did you mean {float(bar) / 100:g}, or {text}%?" if 1 < bar <= 100 else ""
        raise HarnessError(f"--fail-under is an accuracy from 0 to 1, not {text}.{hint}")
    return float(bar)


def _number(text: str, option: str) -> Fraction:
    try:
        above, _, below = text.partition("/")
        if not math.isfinite(float(above) / float(below or 1)):
            raise ValueError(text)
        return Fraction(str(float(above))) / Fraction(str(float(below or 1)))
    except (ValueError, ZeroDivisionError):
        raise HarnessError(f"{option} takes a number, such as 0.5 or 8/255, not {text!r}.") from None


def _budgets(epsilon: Any, norm: str) -> list[float]:
    texts = [part for each in np.ravel(epsilon).tolist() for part in str(each).split(",")]
    if not (budgets := [float(_number(text, "--epsilon")) for text in texts]):
        raise HarnessError("--epsilon needs at least one budget.")
    # In float32, 8/255 may fall just short of eight levels.
    budgets = [round(b * 255) / 255 if abs(b * 255 - round(b * 255)) < 1e-4 and b < 1 else b for b in budgets]
    if (least := min(budgets)) < _LEVEL:
        raise HarnessError(
            f"--epsilon {least:g} is below one 8-bit level, so it lets no saved image change. "
            "The nearest budget that means something is 1/255."
        )
    if norm == "linf" and (most := max(budgets)) > 1:
        hint = f" Did you mean {most:g}/255?" if most <= 255 else ""
        raise HarnessError(
            f"--epsilon {most:g} is outside L∞'s range, since pixels lie in [0, 1]. The largest is 1.{hint}"
        )
    return sorted(set(budgets))


def _check_diameter(request: Request, epsilon: float, workspace: str | Path | None) -> None:
    with Backends([request]) as backends:
        selection = make_plans([request], workspace, backends)[0].selection
    most = math.floor(10 * math.sqrt(math.prod(selection.shape) * (1 if selection.grey else 3))) / 10
    if epsilon > most:
        raise HarnessError(
            f"--epsilon {epsilon:g} is outside L2's range: no two of these images are further apart than "
            f"{most:g}, for pixels in [0, 1]. Did you mean {epsilon:g}/255?"
        )


def _attacks(request: Request, norm: str) -> dict[str, Attack]:
    """A group gives its attacks that can keep the budget. A named one that cannot is refused."""

    def keeps_budget(attack: Attack) -> bool:
        is_free = "norm" in attack.parameters and (
            "norm" not in attack.defaults or f"{attack.name}.norm" in request.set
        )
        return "epsilon" in attack.parameters and (
            is_free or attack.defaults.get("norm", attack.norm) == norm
        )

    groups, found = registry.attack_groups(), dict[str, Attack]()
    for name in request.attack:
        members: Sequence[Component] = groups.get(name, ())
        members = members or [request.objects.get(name) or registry.find("attack", name, [*groups])]
        usable = [a for a in members if isinstance(a, Attack) and keeps_budget(a) and "untargeted" in a.goals]
        if not usable:
            raise HarnessError(f"An audit needs untargeted attacks with an {norm} `epsilon`, unlike {name}.")
        found |= {attack.name: attack for attack in usable}
    return found


def _settings(
    request: Request, attacks: Mapping[str, Attack], budgets: list[float], norm: str, queries: int | None
) -> dict[str, list[Any]]:
    shared: dict[str, list[Any]] = {"epsilon": budgets, "norm": [norm]}
    if queries is not None:
        if not any("queries" in attack.parameters for attack in attacks.values()):
            raise HarnessError(f"--queries limits attacks that query, unlike {' and '.join(attacks)}.")
        shared["queries"] = [queries]
    settings = {
        f"{name}.{parameter}": values
        for name, attack in attacks.items()
        for parameter, values in shared.items()
        if parameter in attack.parameters
    }
    for key in settings.keys() & request.set.keys():
        if request.set[key] != settings[key]:
            raise HarnessError(f"An audit takes {key} from --{key.rpartition('.')[2]}, not from --set.")
    return request.set | settings


def _command(request: Request, own: Mapping[str, Any], given: Sequence[str]) -> str:
    """What repeats the audit: a command, or a call if a part of it is a Python object."""
    words = shlex.split(request.model_copy(update={"dataset": None, "set": {}}).command)[2:]
    options: list[tuple[str, str | None]] = [(k, str(value)) for k, value in own.items() if value is not None]
    for word, following in zip(words, [*words[1:], "--"], strict=True):
        if word.startswith("--") and (name := word[2:].replace("-", "_")) in {*given} - {"fresh"}:
            options.append((name, None if following.startswith("--") else following))
    options += [("set", each) for each in spell_sweeps(request.set)]
    victims = [without_secrets(name) for name in request.victims]
    named = isinstance(request.dataset, str)
    if named and not request.objects:
        flags = [[f"--{name.replace('_', '-')}", *filter(None, [value])] for name, value in options]
        start = ["harness", "audit", ",".join(victims), "--dataset", without_secrets(request.dataset)]
        return shlex.join([*start, *(word for flag in flags for word in flag)])
    keywords: dict[str, list[object]] = {}
    for name, value in options:
        keywords.setdefault(name, []).append(value or True)
    models = ", ".join(f"<{name}>" if name in request.objects else repr(name) for name in victims)
    listed = ", ".join(f"{name}={each if len(each) > 1 else each[0]!r}" for name, each in keywords.items())
    return f"harness.audit([{models}], {repr(request.dataset) if named else '<data>'}, {listed})"
