"""The stages of a run. Each asks the store what is missing, computes that, and commits it chunk by chunk."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, product

from sqlalchemy import select

from ..data.images import from_png
from ..errors import HarnessError, Unusable
from ..progress import progress
from ..store import schema
from ..store.ledger import Cell, Trial
from ..store.packing import pack_ids
from ..tasks.classification import Classification
from .accuracy import check_accuracy
from .bench import Bench, Images
from .defenses import NONE, Chain
from .jobs import Adopt, Defend, Generate, Judge, Picture
from .loader import Loader
from .plan import Imported, Method, Plan
from .records import Records
from .settings import Setting

log = logging.getLogger(__name__)

_SCREENED_IMAGES = 100
_SECONDS_BETWEEN_PACKS = 5


@dataclass
class Stages:
    plan: Plan
    records: Records
    loader: Loader
    bench: Bench

    def __post_init__(self) -> None:
        self.ledger = self.bench.ledger
        self.clean = self.bench.admit(self.records.clean())
        (self.undefended,) = self.ledger.add(schema.defenses, [self.records.defense(NONE)])
        self.victims: dict[Setting, int] = {}
        self.defenses: dict[Chain, int] = {}
        self._classifiers: set[Setting] = set()
        self.trials: dict[Method | Imported, Trial] = {}
        self.cells: list[Cell] = []
        self._packed_at = time.monotonic()

    def screen_models(self) -> None:
        """Before any attack runs, see that each model loads, knows the classes and beats chance."""
        surrogates = {member for method in self.plan.methods for member in method.surrogate}
        for model in self.plan.models:
            try:
                victim = self._screen(model)
            except Unusable as error:
                if model in surrogates:
                    raise HarnessError(f"{error} Choose another --surrogate.") from error
                if model.name not in self.plan.optional:
                    raise
                log.warning("Skipped: %s", error)
                continue
            if model in self.plan.victims:
                self.victims[model] = victim
        if not self.victims:
            raise HarnessError("None of the victims can take part.")

    def screen_priors(self) -> None:
        """A prior named by folder or hub id shows only when it loads what it can do."""
        for user in self.plan.attacks_and_defenses:
            for name, prior in user.priors.items():
                abilities = prior.component.abilities
                if abilities is None:
                    user.check_prior(name, abilities := self.loader.prior(prior).abilities)
                if "classes" in abilities and "text" not in abilities and self.plan.selection.dataset.classes:
                    raise HarnessError(
                        f"The prior {prior.name} knows ImageNet's classes, not this dataset's."
                    )

    def screen_defenses(self) -> None:
        for method in self.plan.methods:
            if method.against.wrapper in method.against.fits and len(method.surrogate) > 1:
                raise HarnessError(
                    f"{method.against.name} is fitted to one model, so an ensemble cannot adapt to it."
                )
            for member in method.surrogate:
                if reason := self._cannot_guard(method.against, member):
                    raise HarnessError(f"An attack on {member.name} cannot adapt: {reason}.")
        for chain, model in product(self.plan.defenses, self.victims):
            if reason := self._cannot_guard(chain, model):
                if model.name not in self.plan.optional:
                    raise HarnessError(f"{model.name} cannot be defended: {reason}.")
                log.warning("Skipped: %s under %s. %s.", model.name, chain.name, reason)

    def _cannot_guard(self, chain: Chain, model: Setting) -> str | None:
        return (
            chain.cannot_guard(self.loader.identity(model), model in self._classifiers)
            if chain.wrapper
            else None
        )

    def _screen(self, model: Setting) -> int:
        record = self.records.victim(model)
        known = self.ledger.rows(select(schema.victims).where(schema.victims.c.key == record["key"]))
        if known:
            facts = {name: known[0]._mapping[name] for name in ("task", "classes", "calibration")}
            self.loader.calibrations[model] = facts["calibration"]
        else:
            loaded = self.loader.victim(model)
            calibration = self.loader.calibrations.get(model, {})
            facts = {"task": loaded.task.name, "classes": loaded.classes or [], "calibration": calibration}
        if facts["task"] == Classification.name:
            self._classifiers.add(model)
        count = len(facts["classes"])
        for sample in self.bench.samples.values() if count else ():
            if (highest := max(sample.label, sample.target or 0)) >= count:
                raise Unusable(
                    f"{model.name}: It has {count} classes, but {sample.id} needs class {highest}, "
                    "counted from 0."
                )
        (victim,) = self.ledger.add(schema.victims, [record | facts])
        if self.plan.selection.dataset.has_photos:
            self._check_accuracy(model, victim, count if model in self._classifiers else None)
        return victim

    def _check_accuracy(self, model: Setting, victim: int, class_count: int | None) -> None:
        first = dict(islice(self.bench.samples.items(), _SCREENED_IMAGES))
        waiting = self._unjudged(self.clean, victim, NONE)
        if waiting := {number: waiting[number] for number in first if number in waiting}:
            with progress(f"Checking {model.name}", len(waiting)) as advance:
                self._judge(Judge(model, NONE, 0), victim, self.undefended, waiting, advance)
        rows = self.ledger.rows(
            select(schema.examples.c.sample_id, *schema.predictions.c["answer", "correct"])
            .join(schema.predictions, schema.predicted_by(victim, self.undefended))
            .where(schema.examples.c.method_id == self.clean, schema.examples.c.sample_id.in_(first))
            .where(schema.predictions.c.error.is_(None))
        )
        if rows and not self.plan.request.allow_low_accuracy:
            shifts = [row.answer - first[row.sample_id].label for row in rows]
            check_accuracy(model.name, sum(row.correct for row in rows), shifts, class_count)

    def open_cells(self, run: int) -> None:
        ledger, plan = self.ledger, self.plan
        packed, undetected = (
            pack_ids(list(self.bench.samples)),
            len(plan.selection.samples) - len(self.bench.samples),
        )
        (selection,) = ledger.add(
            schema.selections, [{**self.records.selection(), "samples": packed, "undetected": undetected}]
        )
        defenses = ledger.add(schema.defenses, [self.records.defense(defense) for defense in plan.defenses])
        self.defenses = dict(zip(plan.defenses, defenses, strict=True))
        sources = list(plan.sources)
        methods = ledger.add(schema.methods, [self.records.method(source) for source in sources])
        ids = dict(zip(sources, methods, strict=True))
        generated = {ids[each]: ids[each.control or each] for each in plan.methods if each.attack.from_noise}
        baselines = [generated.get(method, self.clean) for method in methods]
        rows = [
            {"method_id": method, "selection_id": selection, "baseline_id": baseline}
            for method, baseline in zip(methods, baselines, strict=True)
        ]
        trials = map(Trial, ledger.add(schema.trials, rows), methods, baselines)
        self.trials = dict(zip(sources, trials, strict=True))
        controlled = [(method, method.control) for method in plan.methods if method.control]
        ledger.amend(
            schema.trials, {self.trials[a].id: {"control_id": self.trials[b].id} for a, b in controlled}
        )
        grid = [
            (self.trials[source], victim, self.defenses[chain])
            for source, chains in plan.sources.items()
            for (model, victim), chain in product(self.victims.items(), chains)
            if not self._cannot_guard(chain, model)
        ]
        rows = [
            {"trial_id": trial.id, "victim_id": victim, "defense_id": defense}
            for trial, victim, defense in grid
        ]
        self.cells = [
            Cell(cell, *parts) for cell, parts in zip(ledger.add(schema.cells, rows), grid, strict=True)
        ]
        self.pack()
        ledger.record(schema.requests, [{"cell_id": cell.id, "run_id": run} for cell in self.cells])

    def generate(self, run: int) -> None:
        for source, trial in self.trials.items():
            done = self.ledger.images(trial.method)
            waiting = {n: (n, self.bench.clean_images[n]) for n in self.bench.samples if n not in done}
            if not waiting:
                continue
            with progress(source.label, len(waiting)) as advance:
                if isinstance(source, Imported):
                    chunks = self.bench.run(Adopt(), self._imported(source, waiting), advance)
                else:
                    job = Generate(source, self.plan.request.seed, self.plan.request.eot)
                    chunks = self.bench.run(
                        job, self.bench.pictures(waiting), advance, source.spec.batch_size
                    )
                for chunk in chunks:
                    owner = {"method_id": trial.method, "run_id": run}
                    self.ledger.record(
                        schema.examples, [{**owner, "sample_id": p.row, **row} for p, row in chunk]
                    )

    def _imported(self, source: Imported, waiting: Images) -> Iterator[Picture]:
        for picture in self.bench.pictures(waiting):
            if picture.id not in source.images:
                yield picture._replace(png=b"")
                continue
            png = self.bench.workspace.read_image(source.images[picture.id])
            height, width, _ = from_png(png).shape
            clean = self.plan.selection.view.png(self.bench.samples[picture.row].path, (width, height))
            yield picture._replace(png=png, clean_png=clean or b"")

    def defend(self) -> None:
        """A purified image is computed once, for all victims and for every wrapper that follows it."""
        for chain, defense in self.defenses.items():
            if not chain.transforms:
                continue
            job = Defend(Chain(chain.transforms), self.plan.request.seed)
            (purifier,) = self.ledger.add(schema.defenses, [self.records.defense(job.chain)])
            methods = _methods(cell for cell in self.cells if cell.defense == defense)
            if total := sum(self.bench.count(self._undefended(method, purifier)) for method in methods):
                with progress(f"Defending with {job.chain.name}", total) as advance:
                    for method in methods:
                        for chunk in self.bench.run(
                            job, self.bench.pictures(self._undefended(method, purifier)), advance
                        ):
                            rows = [{"example_id": p.row, "defense_id": purifier, **row} for p, row in chunk]
                            self.ledger.record(schema.defended, rows)
            if chain.wrapper:
                self.ledger.share_defended(purifier, defense)

    def judge(self) -> None:
        # The last victims screened are the likeliest to be loaded still.
        for model, victim in reversed(self.victims.items()):
            own = [cell for cell in self.cells if cell.victim == victim]
            work = [
                (chain, defense, method)
                for chain, defense in self.defenses.items()
                for method in _methods(cell for cell in own if cell.defense == defense)
            ]
            if total := sum(
                self.bench.count(self._unjudged(method, victim, chain)) for chain, _, method in work
            ):
                with progress(f"Judging with {model.name}", total) as advance:
                    for chain, defense, method in work:
                        job = Judge(model, chain, self.plan.request.seed)
                        self._judge(job, victim, defense, self._unjudged(method, victim, chain), advance)

    def _judge(
        self, job: Judge, victim: int, defense: int, images: Images, advance: Callable[[int], None]
    ) -> None:
        for chunk in self.bench.run(job, self.bench.pictures(images), advance):
            judge = {"victim_id": victim, "defense_id": defense}
            self.ledger.record(
                schema.predictions, [{"example_id": p.row, **judge, **row} for p, row in chunk]
            )
            # Often enough for a leaderboard to follow, seldom enough to cost a large grid little.
            if time.monotonic() > self._packed_at + _SECONDS_BETWEEN_PACKS:
                self.pack([cell for cell in self.cells if cell.victim == victim])

    def pack(self, cells: Sequence[Cell] | None = None) -> None:
        """Bring the copies that reports read up to date."""
        started = time.monotonic()
        self.ledger.pack(self.cells if cells is None else cells, list(self.bench.samples))
        self._packed_at = time.monotonic() + 50 * (time.monotonic() - started)

    def _undefended(self, method: int, defense: int) -> Images:
        done = self.ledger.images(method, defense)
        return {sample: image for sample, image in self.ledger.images(method).items() if sample not in done}

    def _unjudged(self, method: int, victim: int, chain: Chain) -> Images:
        defense = self.defenses[chain] if chain.parts else self.undefended
        judged = select(schema.predictions).where(
            schema.predicted_by(victim, defense), schema.predictions.c.error.is_(None)
        )
        return self.ledger.images(method, defense if chain.transforms else None, ~judged.exists())


def _methods(cells: Iterable[Cell]) -> list[int]:
    """The methods whose images these cells count, before and after the attack."""
    return list(
        dict.fromkeys(method for cell in cells for method in (cell.trial.baseline, cell.trial.method))
    )
