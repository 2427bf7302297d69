"""A plan's cells under one seed: opening them in the store, and filling them in the right order."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from ..planning.plan import Method
from ..storage import schema
from ..storage.packing import Outcome, pack_ids
from ..storage.store import Cell, Column, Rows
from .context import Context
from .jobs import Jobs
from .pipeline import run_jobs
from .records import CLEAN
from .sink import Sink

_SECONDS_BETWEEN_PACKS = 5


class Grid:
    def __init__(self, context: Context, seed: int, run: int, follower: Callable[[], None] | None) -> None:
        """`follower` is called every few seconds while it fills, when reports have more to show."""
        self._context, self._run, self._order = context, run, list(context.source.samples)
        self._plan, self._store = plan, store = context.plan, context.store
        purifiers = (chain.purifier for chain in plan.defenses if chain.transforms)
        defenses = {chain: context.records.defense(chain, seed) for chain in (*plan.defenses, *purifiers)}
        self._defenses = dict(zip(defenses, store.add(schema.defenses, [*defenses.values()]), strict=True))
        methods = [context.records.method(source, seed) for source in plan.sources]
        self.clean, *ids = store.add(schema.methods, [CLEAN, *methods])
        self._methods = dict(zip(plan.sources, ids, strict=True))
        self._sources = dict(zip(ids, plan.sources, strict=True))
        self._jobs = Jobs(context, seed, run, self.clean, self._defenses)
        self.cells = self._open_cells()
        store.record(schema.requests, [{"cell_id": cell.id, "run_id": run} for cell in self.cells])
        self._stale: set[int] = set()
        self._follower = follower
        self._unfinished = self.pack(self.cells)

    def _open_cells(self) -> list[Cell]:
        plan, store, methods, source = self._plan, self._store, self._methods, self._context.source
        counted = {
            "samples": pack_ids(self._order),
            "undetected": len(plan.selection.samples) - len(self._order),
        }
        (selection,) = store.add(
            schema.selections, [self._context.records.selection() | counted | {"key": source.key}]
        )
        # Images made from noise have no clean originals, so their control's stand in.
        generated: dict[object, int] = {
            each: methods[each.control or each] for each in plan.methods if each.attack.from_noise
        }
        baselines = {each: generated.get(each, self.clean) for each in methods}
        rows = [
            {"method_id": methods[s], "selection_id": selection, "baseline_id": baselines[s]} for s in methods
        ]
        trials = dict(zip(methods, store.add(schema.trials, rows), strict=True))
        store.amend(
            schema.trials, {trials[m]: {"control_id": trials[m.control]} for m in plan.methods if m.control}
        )
        grid = [
            (trials[each], methods[each], baselines[each], entrant.id, self._defenses[chain])
            for each, chains in plan.sources.items()
            for victim, entrant in self._context.victims.items()
            for chain in chains
            if chain in entrant.defenses and plan.judges(each, victim)
        ]
        rows = [{"trial_id": trial, "victim_id": v, "defense_id": d} for trial, _, _, v, d in grid]
        return [Cell(cell, *parts) for cell, parts in zip(store.add(schema.cells, rows), grid, strict=True)]

    def fill(self) -> None:
        """An image is attacked along with the first group of victims, and read again for each later one."""
        context = self._context
        for defense, version in self._jobs.versions.items():
            if version not in ("image", defense):
                self._store.share_defended(int(version), defense)
        try:
            for group in context.sizes.groups(context.victims):
                ids = {context.victims[each].id for each in group}
                cells = [cell for cell in self._unfinished if cell.victim in ids]
                self._fill(cells, retry=True)
                # Where another run has stored other pixels meanwhile, what was said of ours was dropped.
                self._fill(self.pack(cells), retry=False)
        finally:
            self.pack([cell for cell in self._unfinished if {cell.method, cell.baseline} & self._stale])

    def _fill(self, cells: Sequence[Cell], retry: bool) -> None:
        """Methods follow each other through the pipeline, which pauses only if one needs earlier results."""
        columns: dict[int, dict[Column, None]] = defaultdict(dict)
        # Controls come last, since the attacks' rates are the ones that people wait for.
        controls = {self._methods[each.control] for each in self._plan.methods if each.control}
        for cell in sorted(cells, key=lambda each: each.method in controls):
            for number in (cell.baseline, cell.method):
                columns[number][cell.victim, cell.defense] = None
        sizes, choices = self._context.sizes, self._context.backend.loader.facts.choices
        turn: dict[int, list[Column]] = {}
        for number, own in columns.items():
            source = self._sources.get(number)
            method = source if isinstance(source, Method) else None
            is_untimed = retry and method and sizes.is_slow(method) and sizes.pace_key(method) not in choices
            # An audit needs the images that have fallen, and a verdict on words the clean answers.
            if self._plan.request.audit or self._plan.goal or is_untimed:
                self._perform(turn, retry)
                turn = {}
            if method and method.surrogate and self._plan.request.audit:
                earlier = [self._methods[each] for each in method.after]
                self._store.carry_over(self.clean, earlier, number, next(iter(own)), self._order, self._run)
            if method and is_untimed:
                self._perform({number: list(own)}, retry, only_one=True)
                choices[sizes.pace_key(method)] = self._store.slowest(number)
            turn[number] = list(own)
        self._perform(turn, retry)

    def _perform(self, columns: Mapping[int, Sequence[Column]], retry: bool, only_one: bool = False) -> None:
        with Sink(self._store, self._committed) as sink:
            jobs = (
                job
                for m in columns
                for job in self._jobs.of(m, self._sources.get(m), columns[m], sink, retry)
            )
            first = islice((replace(job, samples=job.samples[:1]) for job in jobs if job.step.first), 1)
            run_jobs(self._context.backend, first if only_one else jobs)
        self._store.save_choices(self._context.backend.loader.facts.choices)

    def unjudged(self, victim: int) -> int:
        """How many images the victim has yet to see, clean or attacked."""
        wanted = {
            (m, c.defense) for c in self._unfinished if c.victim == victim for m in (c.baseline, c.method)
        }
        outcomes = (
            self._store.outcomes(method, [(victim, defense)], self._order) for method, defense in wanted
        )
        return sum(int(np.count_nonzero(each & Outcome.JUDGED == 0)) for each in outcomes)

    def _committed(self, rows: Rows) -> None:
        self._stale |= {row["method_id"] for table in rows for row in table}
        if time.monotonic() > self._next_pack:
            self.pack([cell for cell in self._unfinished if cell.method in self._stale])
            if self._follower:
                self._follower()

    def pack(self, cells: Sequence[Cell]) -> list[Cell]:
        """Bring the copies that reports read up to date, and return the cells that are not whole."""
        started = time.monotonic()
        unfinished = self._store.pack(cells, self._order)
        self._stale -= {self.clean, *(cell.method for cell in cells)}
        # Often enough for a leaderboard to follow, and at most a fiftieth of a large grid's time.
        self._next_pack = time.monotonic() + max(50 * (time.monotonic() - started), _SECONDS_BETWEEN_PACKS)
        return unfinished
