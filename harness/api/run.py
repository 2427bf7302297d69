"""A run from its request to its table."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from rich.filesize import decimal

from ..analysis.provenance import failures
from ..analysis.rates import cell_table
from ..analysis.results import Results
from ..core.errors import HarnessError, WorkFailed, some
from ..engine.checks import Checks
from ..engine.context import Context
from ..engine.grid import Grid
from ..engine.loader import Loader
from ..engine.measuring import Measuring
from ..engine.numerics import numerical_mode
from ..engine.pipeline import Backends
from ..engine.records import CLEAN, Records
from ..engine.source import Source
from ..engine.strength import with_strengths
from ..planning.memory import check_memory
from ..planning.plan import Imported, Plan
from ..planning.planner import make_plan
from ..planning.request import Request, read_requests
from ..storage import schema, workspace_path
from ..storage.store import Store
from ..storage.workspace import NoResults, Workspace
from .experiments import plan_table, say_what_is_left_out
from .interim import Interim
from .preview import preview

log = logging.getLogger(__name__)

ASK_ABOVE_BYTES = 5 * 10**9

Confirm = Callable[[str], bool]


def run(
    attack: Any = None,
    victims: Any = None,
    *,
    workspace: str | Path | None = None,
    config: str | Path | None = None,
    dry_run: bool = False,
    download_only: bool = False,
    **options: Any,
) -> pd.DataFrame:
    """Do what `harness run` does, with its options as keywords, and return one row per cell.

    An attack may be a function, a victim a module or any callable, and the dataset anything in memory.
    `set` takes a mapping such as `{"pgd.epsilon": [4 / 255, 8 / 255]}`, in which a list is a sweep.
    Bad input raises HarnessError. If images failed, WorkFailed is raised once the rest is done.
    """
    requests = read_requests(
        Path(config) if config else None, {"attack": attack, "victims": victims, **options}
    )
    if dry_run:
        return dry(requests, workspace)
    if download_only:
        return download(requests, workspace)
    results = execute(requests, workspace)
    raise_failures(results)
    return cell_table(results)


def dry(requests: Sequence[Request], workspace: str | Path | None) -> pd.DataFrame:
    store, tables = _existing(workspace), []
    with Backends(requests) as backends:
        for plan in make_plans(requests, workspace, backends):
            _announce(plan)
            loader = Loader(plan.hardware, plan.selection)
            loader.facts.choices, loader.facts.goal = store.choices() if store else {}, plan.goal
            tables.append(preview(plan, loader, store))
    return pd.concat(tables, ignore_index=True)


def download(
    requests: Sequence[Request], workspace: str | Path | None, confirm: Confirm = bool
) -> pd.DataFrame:
    """Fetch the data, the checkpoints and the metrics' weights, and list the checkpoints."""
    here = [each.model_copy(update={"workers": None, "cluster": None}) for each in requests]
    rows: dict[str, str] = {}
    with Backends(here) as backends:
        for plan in make_plans(here, workspace, backends, runs_here=False):
            _fetch(plan, _announce(plan), confirm)
            rows |= {each.fingerprint: str(each.fetch()) for each in plan.checkpoints}
            for network in plan.networks:
                Loader(plan.hardware).metric(network)
    return pd.DataFrame(rows.items(), columns=["checkpoint", "path"])


def execute(
    requests: Sequence[Request],
    workspace: str | Path | None,
    confirm: Confirm = bool,
    command: str | None = None,
) -> Results:
    """Every request is checked before the first one starts. `command` is recorded in place of theirs."""
    with Backends(requests) as backends:
        plans, runs, keys = make_plans(requests, workspace, backends, fits=True), [], []
        store = Store(Workspace(workspace, create=True))
        with store.workspace.writing():
            choices = store.choices()
            for plan in plans:
                with opened(plan, backends, store, choices, _announce(plan, command), confirm) as context:
                    runs.append(_execute(context, command))
                    keys.append(context.records)
            for records in keys:
                records.finish()
            store.save_choices(choices)
            say_what_is_left_out(plans)
            return Results.load(store.workspace, runs)


@contextmanager
def opened(
    plan: Plan,
    backends: Backends,
    store: Store,
    choices: dict[str, Any],
    size: int = 0,
    confirm: Confirm = bool,
) -> Iterator[Context]:
    """The plan with its images stored, its models checked, and its strengths found."""
    backend = backends.open(plan.request, plan.hardware, partial(Loader, selection=plan.selection))
    loader = backend.loader
    loader.facts.choices, loader.facts.tuned, loader.facts.goal = choices, not plan.request.untuned, plan.goal
    with numerical_mode(loader.hardware.device):
        source = Source(plan.selection, store)
        store.add_clean_examples(*store.add(schema.methods, [CLEAN]))
        _fetch(plan, size, confirm)
        records = Records(plan, loader, store)
        checks = Checks(plan, records, backend, source, store)
        yield with_strengths(Context(plan, records, backend, source, store, checks.sizes, checks.run()))
    loader.unload()


def _execute(context: Context, command: str | None) -> int:
    plan, store, records = context.plan, context.store, context.records
    row = {"started": datetime.now(UTC), "status": "unfinished", "provenance": records.provenance()}
    (number,) = store.add(schema.runs, [row | {"command": command or _command(context)}])
    interim = None if plan.request.audit else Interim(store.workspace, number)
    # Every cell is opened first, so that a run which is stopped shows what it lacks.
    grids = [Grid(context, seed, number, interim) for seed in plan.request.seed]
    for victim, entrant in context.victims.items():
        if plan.goal and (records.stored(victim) or {}).get("access") != "gradients":
            count = sum(grid.unjudged(entrant.id) for grid in grids) + (plan.goal.texts == ("",))
            log.info("%s will be sent up to %d requests, and more only to retry them.", victim.name, count)
    for grid in grids:
        grid.fill()
    if plan.request.metrics:
        measuring = Measuring(context, grids[0].clean)
        for grid in grids:
            for cell in {cell.trial: cell for cell in grid.cells}.values():
                measuring.measure(plan.request.metrics, cell)
            grid.pack(grid.cells)
    ended = {"status": "finished", "finished": datetime.now(UTC), "provenance": records.provenance()}
    store.amend(schema.runs, {number: ended})
    return number


def raise_failures(results: Results) -> None:
    table = cell_table(results)
    if table["failed"].any():
        causes = failures(results).groupby(["stage", "error"], sort=False)["image"].agg(["first", "nunique"])
        lines = [
            f"{stage}: {error} ({first if count == 1 else f'{count} images, such as {first}'})"
            for (stage, error), first, count in causes.itertuples()
        ]
        listed = some(lines, 5, "\n  ")
        raise WorkFailed(f"Some images failed. The next run retries them.\n  {listed}", table)


def make_plans(
    requests: Sequence[Request],
    workspace: str | Path | None,
    backends: Backends,
    fits: bool = False,
    runs_here: bool = True,
) -> list[Plan]:
    rows = store.imports() if (store := _existing(workspace)) else []
    imports = {(row.name, row.source): Imported(row.name, row.surrogate, row.images) for row in rows}

    def plan(request: Request) -> Plan:
        made = make_plan(request, imports, workspace_path(workspace), backends.hardware(request))
        return check_memory(made) if runs_here else made

    return plan_table(requests, plan, workspace_path(workspace), fits)


def _existing(workspace: str | Path | None) -> Store | None:
    with suppress(NoResults):
        return Store(Workspace(workspace))
    return None


def _announce(plan: Plan, command: str | None = None) -> int:
    size = sum(checkpoint.download_bytes for checkpoint in plan.checkpoints)
    log.info("%s", command or plan.request.command)
    if plan.optional:
        log.info("Victims: %s.", ", ".join(dict.fromkeys(victim.name for victim in plan.victims)))
    count, downloads = len(plan.selection.samples), decimal(size) if size else "nothing"
    log.info("%d images. Device: %s. To download: %s.", count, plan.hardware.name, downloads)
    return size


def _fetch(plan: Plan, size: int, confirm: Confirm) -> None:
    if size > ASK_ABOVE_BYTES and not confirm(f"Download {decimal(size)}?"):
        raise HarnessError("Nothing was downloaded. Name fewer victims, or use --preset small.")
    for checkpoint in plan.checkpoints:
        checkpoint.fetch()


def _command(context: Context) -> str:
    """It names the victims that took part, unless only a group would let some skip a defense."""
    request, victims = context.plan.request, context.victims
    whole = all(len(each.defenses) == len(context.plan.defenses) for each in victims.values())
    names = list(dict.fromkeys(victim.name for victim in victims)) if whole else request.victims
    return request.model_copy(update={"victims": names}).command
