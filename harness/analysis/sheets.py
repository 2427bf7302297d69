"""The tables that a report can show, each as numbers and as text ready for any format."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from .comparison import Comparison
from .labels import UNBOUNDED, goal
from .masking import masking_notes, masking_signs
from .ranking import NO_SURROGATE, attack_ranking, transfer_matrix, victim_ranking
from .rates import DISTORTIONS, SET_METRICS, cell_table
from .results import Results
from .statistics import mean_defined, ratio

ABSENT = "–"
WHITE_BOX_NOTE = "* white-box: the attack had this victim's gradients."
OBLIVIOUS_NOTE = "These attacks did not know of the defenses, which overstates them. See --adaptive."
GENERATED_NOTE = (
    "These images have no originals. The control's images, from the same seeds, stand in for them."
)
INCOMPLETE_NOTE = "! some images failed or are not judged yet, so this is not ranked."

_DIGITS = {"ssim": ".3f", "psnr": ".1f", "l2": ".1f", "linf": ".3f", "lpips": ".3f", "dino": ".3f"}
_DIGITS |= {"fid": ".1f", "kid": ".4f", "fd_dino": ".1f"}
_HEADLINE = ("ssim", "psnr", "lpips", "dino", *SET_METRICS)
_TITLES = DISTORTIONS | SET_METRICS
_LABELLED = ("attack", "surrogate", "victim", "defense", "budget")


class Best(str):
    """The best entry of its column, for formats that can show bold."""


Section = tuple[str, list[list[str]]]


@dataclass(frozen=True)
class Sheet:
    title: str
    data: pd.DataFrame
    header: list[str]
    text_columns: int
    """How many columns at the left hold names. The rest hold numbers."""
    sections: list[Section]
    notes: list[str] = field(default_factory=list)


def number(value: float, style: str) -> str:
    return ABSENT if math.isnan(value) else format(value, style)


def percent(value: float, sign: str = "%") -> str:
    return ABSENT if math.isnan(value) else f"{100 * value:.1f}{sign}"


def interval(low: float, high: float) -> str:
    return ABSENT if math.isnan(low) else f"{100 * low:.1f}–{100 * high:.1f}%"


def _records(frame: pd.DataFrame) -> list[dict[Any, Any]]:
    return frame.to_dict("records")


def cell_sheets(results: Results) -> Iterator[Sheet]:
    """Every cell, under a heading for its attack that gives the distortion and the cost."""
    if results.cells.empty:
        return
    table, signs = cell_table(results), masking_signs(results)
    named = table.join(results.cells[["cell", "trial_id", "is_control", *(f"{k}_label" for k in _LABELLED)]])
    for (dataset, targeted, generated, adaptive), cells in named.groupby(
        ["dataset", "targeted", "from_noise", "adaptive"], sort=False
    ):
        defended, controlled = (
            (cells["defense"] != "none").any(),
            cells["control_flip_rate"].notna().any() and not generated,
        )
        columns: dict[str, Callable[[dict[str, Any]], str] | None] = {
            "victim": lambda c: (
                c["victim_label"] + " *" * c["white_box"] + " !" * bool(c["failed"] or c["pending"])
            ),
            "defense": (lambda c: c["defense_label"]) if defended else None,
            "images": lambda c: str(c["images"]),
            "failed": (lambda c: str(c["failed"])) if cells["failed"].any() else None,
            "abstained": (lambda c: str(c["abstained"])) if cells["abstained"].any() else None,
            "flagged": (lambda c: str(c["flagged"])) if cells["flagged"].any() else None,
            "clean acc.": lambda c: percent(c["clean_accuracy"]),
            "flipped": lambda c: f"{c['flipped']}/{c['clean_correct']}",
            "flip rate": lambda c: percent(c["flip_rate"]),
            "95% interval": lambda c: interval(c["ci_low"], c["ci_high"]),
            "control": (lambda c: percent(c["control_flip_rate"])) if controlled else None,
            "error rate": lambda c: percent(c["error_rate"]),
            "on target": (lambda c: percent(c["target_rate"])) if targeted else None,
            "false yes": _false_accepts if cells["false_accept_rate"].notna().any() else None,
        }
        shown = {name: text for name, text in columns.items() if text}
        sections: dict[int, Section] = {}
        for cell in _records(cells.sort_values(["is_control", "trial_id"], kind="stable")):
            if cell["trial_id"] not in sections:
                sections[cell["trial_id"]] = (_heading(cell), [])
            sections[cell["trial_id"]][1].append([text(cell) for text in shown.values()])
        notes = [
            "flip rate: of the images that were right before, the share that is wrong after.",
            "error rate: the share of all images that is wrong after, which the papers call ASR.",
            *["control: the flip rate of the same sampler with the attack turned off."] * bool(controlled),
            *_task_notes(cells),
            *[OBLIVIOUS_NOTE] * bool(defended and not adaptive),
            *masking_notes(signs[signs["cell"].isin(cells["cell"])]),
            *[GENERATED_NOTE] * bool(generated),
            *[WHITE_BOX_NOTE] * bool(cells["white_box"].any()),
            *[INCOMPLETE_NOTE] * bool((cells["failed"] + cells["pending"]).any()),
        ]
        title = (
            f"{dataset}, {goal(cells['task'].iloc[0], bool(targeted))}"
            + (", adaptive" if adaptive else "")
            + (", generated from noise" if generated else "")
        )
        yield Sheet(
            title, table.loc[cells.index], list(shown), 1 + int(defended), list(sections.values()), notes
        )


def _false_accepts(cell: dict[str, Any]) -> str:
    before, after = cell["clean_false_accept_rate"], cell["false_accept_rate"]
    return ABSENT if math.isnan(before) else f"{percent(before, '')} to {percent(after)}"


def _task_notes(cells: pd.DataFrame) -> Iterator[str]:
    if (cells["task"] == "question-answering").any():
        yield "A vision-language model is right if it says yes when asked about the true class."
    if cells["false_accept_rate"].notna().any():
        yield "false yes: how often it accepts a wrong class or person, before and after the attack."
    for victim, facts in dict(zip(cells["victim_label"], cells["calibration"], strict=True)).items():
        if "calibration_pairs" in facts:
            basis = f"{facts['false_accept_rate']:.2%} of {facts['calibration_pairs']:,} impostor pairs"
            yield f"{victim} accepts a cosine above {facts['threshold']:.3f}, and so {basis}."
    if undetected := cells["undetected"].max():
        yield f"No face was found in {undetected} more pairs, which are in no count."


def _heading(cell: dict[str, Any]) -> str:
    name = cell["attack_label"] + (
        "" if pd.isna(cell["surrogate_label"]) else f" on {cell['surrogate_label']}"
    )
    facts = [
        *["control"] * cell["is_control"],
        *[f"through {cell['against']}"] * cell["adaptive"],
        *[cell["budget_label"]] * (cell["budget_label"] != UNBOUNDED),
        *(f"{_TITLES[key]} {cell[key]:{_DIGITS[key]}}" for key in _HEADLINE if not math.isnan(cell[key])),
        *[f"{cell['seconds_per_image']:.2f} s/image"] * (not math.isnan(cell["seconds_per_image"])),
    ]
    return f"{name}: {', '.join(facts)}" if facts else name


def ranking_sheets(comparison: Comparison) -> Iterator[Sheet]:
    for defense in comparison.columns["defense_label"].unique():
        table = attack_ranking(comparison.under([defense])).drop(columns="row").assign(defense=defense)
        sections = [
            (
                f"{surrogate}, {budget}, {access}",
                [
                    [
                        ABSENT if pd.isna(row["rank"]) else str(row["rank"]),
                        row["attack"] + (f" [{row['note']}]" if row["note"] else ""),
                        percent(row["rate"]),
                        interval(row["ci_low"], row["ci_high"]),
                        percent(row["white_box_rate"]),
                        number(100 * row["gain_over_control"], "+.1f"),
                        *(number(row[metric], _DIGITS[metric]) for metric in ("ssim", "psnr")),
                        number(row["seconds_per_image"], ".2f"),
                    ]
                    for row in _records(league)
                ],
            )
            for (surrogate, budget, access), league in table.groupby(
                ["surrogate", "budget", "access"], sort=False
            )
        ]
        header = [
            "rank",
            "attack",
            "mean",
            "95% interval",
            "white-box",
            "over control",
            "SSIM",
            "PSNR",
            "s/image",
        ]
        note = "Ranks are within a surrogate and budget, and shared where a paired test finds no difference."
        title = f"Attacks by {comparison.measure}, defense {defense}: {comparison.title}"
        yield Sheet(title, table, header, 2, sections, [note])


def robustness_sheets(comparison: Comparison) -> Iterator[Sheet]:
    table = victim_ranking(comparison)
    sections = [
        (
            "attacked white-box" if access == "white-box" else "attacked by transfer only",
            [
                [
                    ABSENT if pd.isna(row["rank"]) else str(row["rank"]),
                    row["victim"] + (f" [{row['note']}]" if row["note"] else ""),
                    row["defense"],
                    percent(row["clean_accuracy"]),
                    percent(row["robust_accuracy"]),
                    interval(row["ci_low"], row["ci_high"]),
                    percent(row["black_box_accuracy"]),
                    str(row["attacks"]),
                ]
                for row in _records(league)
            ],
        )
        for access, league in table.groupby("access")
    ]
    header = [
        "rank",
        "victim",
        "defense",
        "clean acc.",
        "robust acc.",
        "95% interval",
        "transfer only",
        "attacks",
    ]
    note = "robust accuracy: the share of images that are right when clean, and that no attack makes wrong"
    title = f"Victims under the worst attack on each image: {comparison.title}"
    yield Sheet(
        title, table, header, 3, sections, [note + (f" at {comparison.cap}." if comparison.cap else ".")]
    )


def transfer_sheets(comparison: Comparison) -> Iterator[Sheet]:
    """The papers' Table 1: surrogates and attacks against undefended victims."""
    if (comparison.columns["defense"] == "none").any():
        undefended = comparison.under(["none"])
        columns = list(range(len(undefended.columns)))
        yield _matrix(undefended, "Transfer", columns, undefended.columns["victim_label"].tolist(), mean=True)


def defense_sheets(comparison: Comparison) -> Iterator[Sheet]:
    """The papers' defense tables: attacks against each defense, one table to a victim."""
    signs = masking_signs(comparison.results)
    for victim, columns in comparison.columns.groupby("victim_label", sort=False):
        if (columns["defense"] != "none").any():
            names = columns["defense_label"].tolist()
            sheet = _matrix(comparison, f"Defenses of {victim}", list(columns.index), names, mean=False)
            own = signs[signs["cell"].isin(comparison.cells["cell"]) & (signs["victim"] == victim)]
            yield replace(
                sheet,
                notes=[*sheet.notes, *[OBLIVIOUS_NOTE] * (not comparison.adaptive), *masking_notes(own)],
            )


def _matrix(comparison: Comparison, title: str, columns: list[int], names: list[str], mean: bool) -> Sheet:
    rates, own = comparison.rates[:, columns], comparison.white_box[:, columns]
    complete = comparison.complete[:, columns]
    was_run = ~np.isnan(rates).all(1)
    if mean:
        means = mean_defined(np.where(own, np.nan, rates))
        rates, complete = np.c_[rates, means], np.c_[complete, (complete | own).all(1)]
        own = np.c_[own, np.zeros(len(own), bool)]
    judged, correct = (each[columns].sum(-1) for each in comparison.before)
    clean = [percent(value, "") for value in ratio(correct, judged)]
    sections: list[Section] = [("", [[ABSENT, "clean accuracy", *clean, *[ABSENT] * mean]])]
    rows = comparison.rows[was_run].fillna({"surrogate_label": NO_SURROGATE})
    for surrogate, group in rows.groupby("surrogate_label", sort=False):
        lines: list[list[str]] = []
        for _, league in group.groupby("budget", sort=False):
            index = league.index
            contending = np.where(complete[index] & ~league[["is_control"]].to_numpy(bool), rates[index], -1)
            best = (contending == contending.max(0)) & ((contending >= 0).sum(0) > 1)
            for row, label, is_best in zip(index, league["title"], best, strict=True):
                texts = map(_entry, rates[row].tolist(), own[row], complete[row], is_best)
                lines.append(["" if lines else str(surrogate), label, *texts])
        sections.append(("", lines))
    data = (
        transfer_matrix(comparison)
        .drop(columns="row")
        .merge(
            comparison.columns.iloc[columns][["victim_label", "defense_label"]].set_axis(
                ["victim", "defense"], axis=1
            )
        )
    )
    notes = [
        *[WHITE_BOX_NOTE] * bool(own.any()),
        *[INCOMPLETE_NOTE] * bool((~complete & ~np.isnan(rates)).any()),
    ]
    header = ["surrogate", "attack", *names, *["black-box mean"] * mean]
    return Sheet(f"{title}, {comparison.measure} (%): {comparison.title}", data, header, 2, sections, notes)


def _entry(rate: float, white_box: bool, complete: bool, best: bool) -> str:
    text = ABSENT if math.isnan(rate) else percent(rate, "*" if white_box else "") + ("" if complete else "!")
    return Best(text) if best else text


def quality_sheets(comparison: Comparison) -> Iterator[Sheet]:
    """ScoreAdv's Table 2, with the cost."""
    if not comparison.adaptive:
        yield _quality(comparison, "")
    for defense in comparison.columns["defense_label"].unique() if comparison.adaptive else ():
        yield _quality(comparison.under([defense]), f", through {defense}")


def _quality(comparison: Comparison, qualifier: str) -> Sheet:
    rows = comparison.rows
    notes = [comparison.results.trials[trial]["set_metrics"] or {} for trial in rows["trial_id"]]
    titles = {
        key: title
        for key, title in _TITLES.items()
        if rows[key].notna().any() or any(key in each for each in notes)
    }
    lines = [
        [
            NO_SURROGATE if pd.isna(row["surrogate_label"]) else row["surrogate_label"],
            row["title"],
            *(number(row[key], _DIGITS[key]) for key in titles),
            number(row["seconds_per_image"], ".2f"),
            number(row["gradients_per_image"], ".0f"),
        ]
        for row in _records(rows)
    ]
    remarks = {
        f"{titles[key]} is {each['note']}." for own in notes for key, each in own.items() if "note" in each
    }
    if sizes := sorted({int(size) for size in rows["set_images"].dropna()}):
        remarks.add(
            f"Set metrics compare {', '.join(map(str, sizes))} images with the photos, or else the control's."
        )
    data = rows.drop(columns=["line", "trial_id", "attack_label", "title"]).rename(
        columns={"surrogate_label": "surrogate"}
    )
    header = ["surrogate", "attack", *titles.values(), "s/image", "gradients"]
    return Sheet(
        f"Image quality and cost{qualifier}: {comparison.title}",
        data,
        header,
        2,
        [("", lines)],
        sorted(remarks),
    )


BY_COMPARISON: dict[str, Callable[[Comparison], Iterator[Sheet]]] = {
    "ranking": ranking_sheets,
    "robustness": robustness_sheets,
    "transfer": transfer_sheets,
    "defense": defense_sheets,
    "quality": quality_sheets,
}
