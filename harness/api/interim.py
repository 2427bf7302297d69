"""The rates of a long run while it is still going."""

import logging
import time

from ..analysis.rates import cell_table
from ..analysis.results import Results
from ..core.errors import some
from ..storage.workspace import Workspace

log = logging.getLogger(__name__)

_QUIET_SECONDS = 10  # a shorter run needs only its table
_SECONDS_BETWEEN_LINES = 60


class Interim:
    """Call it when results have been stored. An attack gets a line with its first, and then once a minute."""

    def __init__(self, workspace: Workspace, run: int) -> None:
        self._workspace, self._run = workspace, run
        self._due = time.monotonic() + _QUIET_SECONDS
        self._said: dict[object, tuple[str, float]] = {}

    def __call__(self) -> None:
        if (now := time.monotonic()) < self._due:
            return
        results = Results.load(self._workspace, [self._run])
        cells = cell_table(results).join(results.cells.filter(regex="_label$|^trial_id$")).query("images > 0")
        for trial, own in cells.groupby("trial_id"):
            first = own.iloc[0]
            verb = "reaches its target" if first["targeted"] else "flips"
            hits = (own["target_rate"] * own["images"]).round() if first["targeted"] else own["flipped"]
            among = own["images" if first["targeted"] else "clean_correct"]
            victims = own["victim_label"] + (" under " + own["defense_label"]).replace(" under none", "")
            counts = [f"{k:.0f}/{n} on {name}" for k, n, name in zip(hits, among, victims, strict=True)]
            attack = " from ".join(first[["attack_label", "surrogate_label"]].dropna())
            line = f"So far, {attack} {verb} {some(counts, 6)}."
            said, due = self._said.get(trial, ("", now))
            if line != said and now >= due:
                log.info("%s", line)
                self._said[trial] = line, now + _SECONDS_BETWEEN_LINES
        self._due = now + 50 * (time.monotonic() - now)  # reading a large store takes seconds
