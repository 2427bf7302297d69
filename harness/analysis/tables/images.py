"""Each image of each cell, with what the victim said before and after."""

from collections.abc import Iterator

import pandas as pd

from ..images import image_rows
from ..labels import scenario, with_budget
from ..results import Results
from .table import ABSENT, Columns, Record, Table, lines, metric, number


def said(row: Record, key: str) -> str:
    """A class or an answer, by its name if it has one."""
    return next((str(row[each]) for each in (f"{key}_name", key) if pd.notna(row[each])), ABSENT)


_COLUMNS: Columns = {
    "image": lambda row: row["image"],
    "label": lambda row: said(row, "label"),
    "target": lambda row: said(row, "target"),
    "verdict": lambda row: row["verdict"],  # before the answers, which may run off the screen
    "clean answer": lambda row: said(row, "clean_answer"),
    "answer": lambda row: said(row, "answer"),
    "similarity": lambda row: number(row["similarity"], ".3f"),
    "SSIM": lambda row: metric(row, "ssim"),
    "PSNR": lambda row: metric(row, "psnr"),
    "L∞": lambda row: metric(row, "linf"),
}


def image_tables(results: Results) -> Iterator[Table]:
    for _, cells in results.cells.groupby(["family", "targeted", "from_noise", "adaptive"], sort=False):
        rows = image_rows(results.keep(results.cells["cell"].isin(cells["cell"])))
        described = cells.set_index("cell").to_dict("index")
        relevant = {
            "label": (cells["task"] != "describing").any(),
            "target": cells["targeted"].any(),
            "similarity": rows["similarity"].notna().any(),
        }
        columns = {name: write for name, write in _COLUMNS.items() if relevant.get(name, True)}
        sections = [(_heading(described[cell]), lines(columns, own)) for cell, own in rows.groupby("cell")]
        note = "The formats json and csv have every field, and each stored file's path."
        yield Table(
            scenario(cells.iloc[0].to_dict()),
            rows,
            list(columns),
            list(columns).index("answer") + 1,
            sections,
            [note],
        )


def _heading(cell: Record) -> str:
    attack = with_budget(cell["attack_label"], cell["budget_label"])
    origin: str = "" if pd.isna(cell["surrogate_label"]) else f" on {cell['surrogate_label']}"
    defense = "" if cell["defense"] == "none" else f" under {cell['defense_label']}"
    return f"{attack}{origin}, judged by {cell['victim_label']}{defense}"
