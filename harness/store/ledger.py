"""What a run reads from the store and writes to it."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Row, Select, Table, case, func, literal, select, update
from sqlalchemy.dialects.sqlite import insert

from .packing import Outcome, pack_metrics, unpack_ids
from .schema import (
    METRICS,
    among,
    cells,
    defended,
    defended_by,
    examples,
    predicted_by,
    predictions,
    samples,
    selections,
    trials,
)
from .workspace import Workspace

Values = Mapping[str, Any]


class Trial(NamedTuple):
    id: int
    method: int
    baseline: int
    """The method whose images show what the victims said before the attack."""


class Cell(NamedTuple):
    id: int
    trial: Trial
    victim: int
    defense: int


class Ledger:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace

    def rows(self, query: Select[*tuple[Any, ...]]) -> Sequence[Row[*tuple[Any, ...]]]:
        with self.workspace.connect() as connection:
            return connection.execute(query).all()

    def find(self, table: Table, keys: Sequence[str]) -> dict[str, int]:
        """The id of each key that is stored."""
        query = select(table.c.key, table.c.id).where(among(table.c.key, keys))
        return {row.key: row.id for row in self.rows(query)}

    def add(self, table: Table, rows: Sequence[Values]) -> list[int]:
        """Insert the rows, or update those that are there, and return their ids."""
        if not rows:
            return []
        statement = insert(table)
        latest = {name: statement.excluded[name] for name in rows[0]}
        upsert = statement.on_conflict_do_update(set_=latest).returning(table.c.id)
        with self.workspace.connect() as connection:
            return [connection.execute(upsert, row).scalar_one() for row in rows]

    def add_clean_examples(self, clean: int) -> None:
        """Every sample's own image is an example of the method "clean", and is judged like any other."""
        own = select(literal(clean), samples.c.id, samples.c.image).where(samples.c.image.is_not(None))
        statement = insert(examples).from_select(["method_id", "sample_id", "image"], own)
        with self.workspace.connect() as connection:
            connection.execute(statement.on_conflict_do_nothing())

    def share_defended(self, source: int, target: int) -> None:
        """Give one defense the images of another, whose transforms it begins with."""
        rows = select(defended.c.example_id, literal(target), *defended.c["image", "error"]).where(
            defended.c.defense_id == source
        )
        with self.workspace.connect() as connection:
            connection.execute(
                insert(defended).prefix_with("OR REPLACE").from_select(defended.c.keys(), rows)
            )

    def record(self, table: Table, rows: Sequence[Values]) -> None:
        """Commit results. They may replace a failure, but never a result that another run has stored."""
        if not rows:
            return
        names = [column.name for column in table.c if column.name != "id"]
        statement = insert(table)
        if "error" in names:
            latest = {name: statement.excluded[name] for name in names}
            statement = statement.on_conflict_do_update(set_=latest, where=table.c.error.is_not(None))
        with self.workspace.connect() as connection:
            connection.execute(statement, [{name: row.get(name) for name in names} for row in rows])

    def amend(self, table: Table, changes: Mapping[int, Values]) -> None:
        """Change some columns of the rows with these ids."""
        with self.workspace.connect() as connection:
            for identifier, values in changes.items():
                connection.execute(update(table).where(table.c.id == identifier).values(values))

    def images(
        self, method: int, defense: int | None = None, *conditions: ColumnElement[bool]
    ) -> dict[int, tuple[int, str]]:
        """By sample, the method's example and its image: as generated, or as the defense left it."""
        image = examples.c.image if defense is None else defended.c.image
        query = select(examples.c.sample_id, examples.c.id, image).select_from(examples)
        if defense is not None:
            query = query.join(defended, defended_by(defense))
        query = query.where(examples.c.method_id == method, image.is_not(None), *conditions)
        return {sample: (example, name) for sample, example, name in self.rows(query)}

    def outcomes(self, method: int, victim: int, defense: int) -> dict[int, int]:
        """By sample, the Outcome bits that the method's own image decides."""
        error = func.coalesce(examples.c.error, defended.c.error, predictions.c.error)
        verdict = case(
            (error.is_not(None), int(Outcome.FAILED)),
            (predictions.c.example_id.is_(None), 0),
            (predictions.c.abstained, Outcome.JUDGED | Outcome.ABSTAINED),
            (predictions.c.flagged, Outcome.JUDGED | Outcome.FLAGGED),
            else_=case((predictions.c.correct, int(Outcome.JUDGED)), else_=Outcome.JUDGED | Outcome.WRONG)
            + case((predictions.c.on_target, int(Outcome.ON_TARGET)), else_=0),
        )
        query = (
            select(examples.c.sample_id, verdict)
            .select_from(examples)
            .outerjoin(defended, defended_by(defense))
            .outerjoin(predictions, predicted_by(victim, defense))
            .where(examples.c.method_id == method)
        )
        return dict(map(tuple, self.rows(query)))

    def pack(self, listed: Sequence[Cell], order: Sequence[int]) -> None:
        """Rewrite the packed copies of these cells and of their trials."""
        for trial in {cell.trial for cell in listed}:
            query = select(examples.c.sample_id, *examples.c[METRICS]).where(
                examples.c.method_id == trial.method
            )
            measured = {sample: values for sample, *values in self.rows(query)}
            rows = [measured.get(sample, [None] * len(METRICS)) for sample in order]
            self.amend(trials, {trial.id: {"metrics": pack_metrics(rows)}})

        def in_order(method: int, victim: int, defense: int) -> bytes:
            outcomes = self.outcomes(method, victim, defense)
            return bytes(outcomes.get(sample, 0) for sample in order)

        before = cache(in_order)
        packed = {}
        for cell, trial, victim, defense in listed:
            after = in_order(trial.method, victim, defense)
            packed[cell] = {"outcomes": bytes(map(_paired, before(trial.baseline, victim, defense), after))}
        self.amend(cells, packed)

    def repack(self) -> None:
        """The same for every cell, after rows have been merged or removed."""
        query = select(
            cells.c.id, *trials.c["id", "method_id", "baseline_id"], *cells.c["victim_id", "defense_id"]
        ).join(trials)
        for selection, packed in self.rows(select(*selections.c["id", "samples"])):
            rows = self.rows(query.where(trials.c.selection_id == selection))
            self.pack([Cell(cell, Trial(*trial), v, d) for cell, *trial, v, d in rows], unpack_ids(packed))


def _paired(clean: int, attacked: int) -> int:
    """An image counts only once both its versions are judged."""
    if (clean | attacked) & Outcome.FAILED:
        return Outcome.FAILED
    if not (clean and attacked):
        return 0
    correct = not clean & (Outcome.WRONG | Outcome.ABSTAINED | Outcome.FLAGGED)
    return (
        attacked | Outcome.CLEAN_CORRECT * correct | Outcome.CLEAN_ON_TARGET * bool(clean & Outcome.ON_TARGET)
    )
