"""Audits: for each victim, defense and budget, the images that were right under every attack."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ..storage import reading
from ..storage.packing import Outcome
from ..storage.schema import METRICS
from .rates import has
from .results import Results, unpack
from .statistics import Flags, wilson

Record = dict[Any, Any]

COLUMNS = [
    *("victim", "defense", "dataset", "norm", "epsilon", "attacks", "access"),
    *("images", "clean_correct", "robust", "robust_accuracy", "ci_low", "ci_high"),
    *("gradients_per_image", "queries_per_image", "seconds", "warnings"),
    *("clean_accuracy", "failed", "queries", "published", "versus", "p_value", "run"),
]
_CURVE = ["selection_id", "victim_id", "defense_id", "norm"]
_RACE_BY_ACCESS = {"scores": "square", "labels": "hopskipjump"}


@dataclass(frozen=True)
class Finding:
    """One victim under one defense and budget."""

    results: Results
    cells: list[Record]
    """One for each attack."""
    within: list[Record]
    """The same, and those of smaller budgets."""

    def __getitem__(self, column: str) -> Any:
        return self.cells[0][column]

    def _any(self, bits: int, cells: list[Record]) -> Flags:
        found: Flags = np.any([has(unpack(cell["outcomes"]), bits) for cell in cells], axis=0)
        return found

    @cached_property
    def clean(self) -> Flags:
        return self._any(Outcome.CLEAN_CORRECT, self.cells)

    @cached_property
    def failed(self) -> Flags:
        """Also the images that a stopped run has not reached."""
        judged = [has(unpack(cell["outcomes"]), Outcome.JUDGED) for cell in self.cells]
        lacking: Flags = ~np.all(judged, axis=0)
        return lacking

    @cached_property
    def robust(self) -> Flags:
        lost = self._any(Outcome.WRONG, self.within) | self._any(Outcome.ABSTAINED, self.within)
        return self.clean & ~lost & ~self.failed

    @property
    def access(self) -> str:
        return str(self.results.stored.victims[self["victim_id"]]["access"])

    @property
    def attacks(self) -> list[str]:
        names = (cell["attack"] for cell in self.cells)
        return list(dict.fromkeys(_RACE_BY_ACCESS.get(self.access, n) if n == "race" else n for n in names))

    def spent(self, cost: str) -> float:
        """At this budget. An image that fell at a smaller one costs nothing here."""
        values = (self.results.metrics(cell["trial_id"])[:, METRICS.index(cost)] for cell in self.cells)
        return float(sum(np.nansum(each, dtype=float) for each in values))

    @cached_property
    def warnings(self) -> list[str]:
        order = self.results.sample_ids(self["selection_id"])
        noted: dict[str, set[object]] = defaultdict(set)
        for cell in self.cells:
            made = reading.images_of(self.results.workspace, cell["method_id"], order)
            for sample, notes in made["notes"].dropna().items():
                for note in notes:
                    noted[note].add(sample)
        counts = {text.removesuffix("."): len(samples) for text, samples in noted.items()} | {
            "Images failed or are not judged yet, and count as lost": self.failed.sum(),
            "The defense abstained under attack, which counts as a loss": (
                self.clean & self._any(Outcome.ABSTAINED, self.cells)
            ).sum(),
            "The detector caught the attack, which counts as robust": (
                self.robust & self._any(Outcome.FLAGGED, self.cells)
            ).sum(),
        }
        found = [f"{text} ({n:,} image{'s' * int(n > 1)})." for text, n in counts.items() if n]
        if self.spent("queries") and not self.spent("gradients"):
            seen = "labels" if self.access == "labels" or self.attacks == ["hopskipjump"] else "scores"
            found.append(
                f"An upper bound: the attacker had only {seen}. One with gradients may break many more."
            )
        if source := self._source:
            low, high = wilson(self.clean.sum(), len(self.clean))
            if not low <= source["clean"] <= high:
                found.append(
                    f"Its clean accuracy is not the published {source['clean']:.1%}. Check the weights, and "
                    "that the images and their preprocessing are the benchmark's."
                )
        return found

    @property
    def _source(self) -> Record | None:
        """The figures that the undefended model's source reports."""
        source = self["victim_params"].get("published")
        return source if self["defense"] == "none" and isinstance(source, dict) else None

    @property
    def published(self) -> float | None:
        """The robust accuracy that the model's source reports at this budget."""
        source = self._source
        if source and source["norm"] == self["norm"] and np.isclose(source["epsilon"], self["epsilon"]):
            return float(source["robust"])
        return None


def findings(results: Results) -> list[Finding]:
    """Of the audits among these results, each curve from its smallest budget up."""
    if results.cells.empty or (cells := results.cells[results.cells["audit"]]).empty:
        return []
    cells = cells.assign(
        norm=[results.stored.methods[each]["norm"] for each in cells["method_id"]],
        epsilon=[params["epsilon"] for params in cells["params"]],
    )
    found = []
    for _, curve in cells.groupby(_CURVE):
        records = curve.to_dict("records")
        for epsilon in sorted(set(curve["epsilon"])):
            within = [cell for cell in records if cell["epsilon"] <= epsilon]
            found.append(Finding(results, [cell for cell in within if cell["epsilon"] == epsilon], within))
    return found


def audit_table(results: Results) -> pd.DataFrame:
    """One row for each victim, defense and budget. It is empty if these results hold no audit."""
    return table_of(findings(results))


def table_of(found: list[Finding]) -> pd.DataFrame:
    rows = []
    for finding, queries, rival in zip(found, _queries(found), rivals(found), strict=True):
        images, clean, robust = len(finding.clean), int(finding.clean.sum()), int(finding.robust.sum())
        low, high = wilson(robust, images)
        rows.append(
            {
                **{name: finding[f"{name}_label"] for name in ("victim", "defense", "dataset")},
                **{name: finding[name] for name in ("norm", "epsilon", "run")},
                **{name: getattr(finding, name) for name in ("attacks", "access", "warnings", "published")},
                "images": images,
                "clean_correct": clean,
                "robust": robust,
                "failed": int(finding.failed.sum()),
                "clean_accuracy": clean / images,
                "robust_accuracy": robust / images,
                "ci_low": float(low),
                "ci_high": float(high),
                "gradients_per_image": round(finding.spent("gradients")) / images,
                "queries_per_image": queries / images,
                "queries": queries,
                "seconds": finding.spent("seconds"),
                "versus": rival and rival["victim_label"],
                "p_value": rival and mcnemar(finding.robust, rival.robust),
            }
        )
    return pd.DataFrame(rows, columns=COLUMNS).astype({"published": float, "p_value": float})


def _queries(found: list[Finding]) -> Iterator[int]:
    """What a served victim answered besides the attacks' queries, as for judging, goes to its first row."""
    attacked = [round(each.spent("queries")) for each in found]
    besides: dict[tuple[int, str], int] = {}
    for finding, count in zip(found, attacked, strict=True):
        sent = finding.results.stored.runs[finding["run"]]["provenance"].get("requests", {})
        key = finding["run"], finding["victim"]
        besides[key] = besides.get(key, sent.get(finding["victim"], 0)) - count
    for finding, count in zip(found, attacked, strict=True):
        yield count + max(besides.pop((finding["run"], finding["victim"]), 0), 0)


def rivals(found: list[Finding]) -> Iterator[Finding | None]:
    """For each, the first victim that met the same attacks on the same images, unless that is itself."""
    first: dict[object, Finding] = {}
    for each in found:
        key = each["selection_id"], each["defense_id"], each["norm"], each["epsilon"], *sorted(each.attacks)
        rival = None if each.failed.any() else first.setdefault(key, each)
        yield None if rival is each else rival


def mcnemar(first: Flags, second: Flags) -> float:
    """The exact two-sided p-value that two models are equally often right on the same images."""
    from scipy.special import bdtr

    only = int((first & ~second).sum()), int((second & ~first).sum())
    return min(2 * float(bdtr(min(only), sum(only), 0.5)), 1.0)
