"""The stages of a run. Each asks the store what is missing, computes that, and commits it chunk by chunk."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

from ..data.images import from_png
from ..progress import progress
from ..store import schema
from ..store.ledger import Cell, Trial
from ..store.packing import pack_ids
from .bench import Bench, Images
from .defenses import Chain
from .jobs import Adopt, Defend, Generate, Judge, Picture
from .plan import Imported, Method, Plan
from .records import Records
from .settings import Setting

_SECONDS_BETWEEN_PACKS = 5


class Stages:
    def __init__(
        self,
        plan: Plan,
        records: Records,
        bench: Bench,
        victims: Mapping[Setting, tuple[int, list[Chain]]],
        run: int,
    ) -> None:
        """Open the run's trials and cells in the store. `victims` is what screening found."""
        self.plan, self.records, self.bench, self.run = plan, records, bench, run
        self.ledger = ledger = bench.ledger
        self.victims = {model: victim for model, (victim, _) in victims.items()}
        defenses = ledger.add(schema.defenses, [records.defense(chain) for chain in plan.defenses])
        self.defenses = dict(zip(plan.defenses, defenses, strict=True))
        self.trials = self._open_trials()
        grid = [
            (self.trials[source], victim, self.defenses[chain])
            for source, chains in plan.sources.items()
            for victim, guards in victims.values()
            for chain in chains
            if chain in guards
        ]
        rows = [{"trial_id": trial.id, "victim_id": v, "defense_id": d} for trial, v, d in grid]
        ids = ledger.add(schema.cells, rows)
        self.cells = [Cell(cell, *parts) for cell, parts in zip(ids, grid, strict=True)]
        self.pack()
        ledger.record(schema.requests, [{"cell_id": cell, "run_id": run} for cell in ids])

    def _open_trials(self) -> dict[Method | Imported, Trial]:
        ledger, plan, samples = self.ledger, self.plan, list(self.bench.samples)
        counted = {"samples": pack_ids(samples), "undetected": len(plan.selection.samples) - len(samples)}
        (selection,) = ledger.add(schema.selections, [self.records.selection() | counted])
        sources = list(plan.sources)
        methods = ledger.add(schema.methods, [self.records.method(source) for source in sources])
        ids = dict(zip(sources, methods, strict=True))
        generated = {ids[each]: ids[each.control or each] for each in plan.methods if each.attack.from_noise}
        baselines = [generated.get(method, self.bench.clean) for method in methods]
        rows = [
            {"method_id": method, "selection_id": selection, "baseline_id": baseline}
            for method, baseline in zip(methods, baselines, strict=True)
        ]
        opened = map(Trial, ledger.add(schema.trials, rows), methods, baselines)
        trials = dict(zip(sources, opened, strict=True))
        controls = {
            trials[each].id: {"control_id": trials[each.control].id} for each in plan.methods if each.control
        }
        ledger.amend(schema.trials, controls)
        return trials

    def generate(self) -> None:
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
                    owner = {"method_id": trial.method, "run_id": self.run}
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
                        pictures = self.bench.pictures(self._undefended(method, purifier))
                        for chunk in self.bench.run(job, pictures, advance):
                            rows = [{"example_id": p.row, "defense_id": purifier, **row} for p, row in chunk]
                            self.ledger.record(schema.defended, rows)
            if chain.wrapper:
                self.ledger.share_defended(purifier, defense)

    def judge(self) -> None:
        # The last victims screened are the likeliest to be loaded still.
        for model, victim in reversed(self.victims.items()):
            own = [cell for cell in self.cells if cell.victim == victim]
            work = [
                (
                    chain,
                    defense,
                    partial(self.bench.unjudged, method, victim, defense, bool(chain.transforms)),
                )
                for chain, defense in self.defenses.items()
                for method in _methods(cell for cell in own if cell.defense == defense)
            ]
            if total := sum(self.bench.count(waiting()) for _, _, waiting in work):
                with progress(f"Judging with {model.name}", total) as advance:
                    for chain, defense, waiting in work:
                        job = Judge(model, chain, self.plan.request.seed)
                        self.bench.judge(
                            job, victim, defense, waiting(), partial(self._advance, advance, own)
                        )

    def _advance(self, advance: Callable[[int], None], cells: Sequence[Cell], count: int) -> None:
        advance(count)
        if time.monotonic() > self._next_pack:
            self.pack(cells)

    def pack(self, cells: Sequence[Cell] | None = None) -> None:
        """Bring the copies that reports read up to date."""
        started = time.monotonic()
        self.ledger.pack(self.cells if cells is None else cells, list(self.bench.samples))
        # Often enough for a leaderboard to follow, and at most a fiftieth of a large grid's time.
        self._next_pack = time.monotonic() + max(50 * (time.monotonic() - started), _SECONDS_BETWEEN_PACKS)

    def _undefended(self, method: int, defense: int) -> Images:
        done = self.ledger.images(method, defense)
        return {sample: image for sample, image in self.ledger.images(method).items() if sample not in done}


def _methods(cells: Iterable[Cell]) -> list[int]:
    """The methods whose images these cells count, before and after the attack."""
    return list(
        dict.fromkeys(method for cell in cells for method in (cell.trial.baseline, cell.trial.method))
    )
