"""The papers' own figures. They never enter the store, a ranking or a report."""

import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

import pandas as pd


@dataclass(frozen=True)
class Published:
    config: str
    paper: str
    title: str
    note: str
    names: Mapping[str, str]
    """From the paper's names for attacks and surrogates to ours."""
    columns: list[str] = field(default_factory=list)
    rows: list[list[Any]] = field(default_factory=list)
    """None for a sweep, whose values the paper only plots."""
    cells: list[dict[str, str]] = field(default_factory=list)
    """For each column of numbers, the victim and defense or the metric that it stands for."""
    surrogate: str | None = None

    @property
    def figures(self) -> pd.DataFrame:
        return pd.DataFrame(self.rows, columns=self.columns)

    def entries(self) -> Iterator[dict[str, Any]]:
        """Each figure under our names. Rates are fractions."""
        for row in self.rows:
            *surrogate, attack = (self.names[each] for each in row if isinstance(each, str))
            values = dict(zip(self.columns[len(surrogate) + 1 :], row[len(surrogate) + 1 :], strict=True))
            for cell, value in zip(self.cells, values.values(), strict=False):  # a last mean has no cell
                value += values.get(cell.get("change_from", ""), 0)
                own = {"surrogate": surrogate[0] if surrogate else self.surrogate, "attack": attack}
                yield {**own, **cell, "published": value if "metric" in cell else value / 100}


def published_tables() -> list[Published]:
    stored = tomllib.loads(files(__package__).joinpath("published.toml").read_text("utf-8"))
    return [
        Published(**each | {"names": stored["names"] | each.get("names", {})}) for each in stored["table"]
    ]
