"""The command line. Each command imports what it needs when it runs, so that `--help` is instant."""

import sys

import typer

from ..errors import HarnessError
from . import catalogue, results, running, upkeep

app = typer.Typer(
    help="Cross adversarial attacks with victims and defenses, store every result, and rank them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("run")(running.run)
app.command("list")(catalogue.list_components)
app.command("show")(catalogue.show)
app.command("check")(catalogue.check)
app.command("report")(results.report)
app.command("compare")(results.compare)
app.command("figure")(results.figure)
app.command("export")(results.export)
app.command("fit")(running.fit)
app.command("import")(running.import_folder)
app.command("leaderboard")(results.leaderboard)
app.command("runs")(upkeep.runs)
app.command("merge")(upkeep.merge)
app.command("delete")(upkeep.delete)
app.command("prune")(upkeep.prune)
app.command("verify")(upkeep.verify)


def main() -> None:
    try:
        app(prog_name="harness")
    except (HarnessError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_status if isinstance(error, HarnessError) else 1)
