"""The checks that need loaded models. They all come before any attack runs."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import islice
from math import comb
from typing import Any, NamedTuple

from ..core.abilities import LEAST_FIRST
from ..core.errors import HarnessError, Unusable
from ..metrics.sentences import Sentences
from ..models.classifier import Classifier
from ..models.surrogate import only_gives
from ..planning.defenses import NONE, Chain
from ..planning.plan import Method, Plan
from ..planning.settings import Setting
from ..registry.code import is_built_in
from ..storage import schema
from ..storage.store import Column, Store
from .pipeline import Backend, Job, run_jobs
from .records import CLEAN, Records
from .sink import Destination, Sink
from .sizing import Footprint, Sizes
from .source import Source
from .stages import Judge
from .worker import Branch, Step

log = logging.getLogger(__name__)

_CHECKED_IMAGES = 100


class Entrant(NamedTuple):
    """A victim that takes part."""

    id: int
    defenses: list[Chain]
    """Those that can guard it."""


class Checks:
    def __init__(self, plan: Plan, records: Records, backend: Backend, source: Source, store: Store) -> None:
        self._plan, self._records, self._backend, self._source = plan, records, backend, source
        self._store, self._loader = store, backend.loader
        self._rows: dict[Setting, Mapping[str, Any]] = {}
        self._footprints: dict[Setting, Footprint] = {}
        self.sizes = Sizes(plan, backend, self._footprints)

    def run(self) -> dict[Setting, Entrant]:
        self._check_priors()
        if self._plan.goal:
            self._loader.metric(Sentences)
        surrogates = {member for method in self._plan.methods for member in method.surrogate}
        for model in sorted(self._plan.models, key=lambda each: each not in surrogates):
            try:
                self._rows[model] = self._described(model)
            except Unusable as error:
                if model in surrogates and not self._plan.request.audit:
                    raise HarnessError(f"{error} Choose another --surrogate.") from error
                if model in surrogates or model.name not in self._plan.optional:
                    raise
                log.warning("Skipped: %s", error)
                continue
            for method in self._plan.methods:
                if model in method.surrogate:
                    self._check_method(method, model)
            if self._plan.selection.dataset.has_photos and not self._plan.goal:
                self._check_accuracy(model)
        if not (victims := [each for each in self._plan.victims if each in self._rows]):
            raise HarnessError("None of the victims can take part.")
        return {each: Entrant(self._rows[each]["id"], self._defenses_of(each)) for each in victims}

    def _check_priors(self) -> None:
        """A prior named by folder or hub id shows only when it loads what it can do."""
        for user in self._plan.attacks_and_defenses:
            for name, prior in user.priors.items():
                abilities = prior.component.abilities
                if abilities is None:
                    user.check_prior(name, abilities := self._loader.prior(prior).abilities)
                if (
                    "classes" in abilities
                    and "text" not in abilities
                    and self._plan.selection.dataset.classes
                ):
                    raise HarnessError(
                        f"The prior {prior.name} knows ImageNet's classes, not this dataset's."
                    )

    def _described(self, model: Setting) -> Mapping[str, Any]:
        """Its row in the store. A model that is there already need not be loaded."""
        record, facts = self._records.victim(model), self._loader.facts
        row, key = self._store.victim(record["key"]), f"footprint {record['key']}"
        if row:
            facts.calibrations[model.key] = row["calibration"]
        if not row or key not in facts.choices:
            loaded = self._loader.victim(model)
            facts.choices[key] = list(Footprint.of(loaded, self._loader.photos()[:1]))
            row = record | {
                "task": loaded.task.name,
                "classes": loaded.classes or [],
                "access": loaded.access,
            }
            row |= {"channels": loaded.channels, "calibration": facts.calibrations.get(model.key, {})}
        count = len(row["classes"])
        for sample in self._source.samples.values() if count else ():
            if (highest := max(sample.label, sample.target or 0)) >= count:
                raise Unusable(
                    f"{model.name}: It has {count} classes, but {sample.id} needs class {highest}, "
                    "counted from 0."
                )
        self._footprints[model] = Footprint(*facts.choices[key])
        self._store.save_choices(facts.choices)
        return row if "id" in row else {**row, "id": self._store.add(schema.victims, [row])[0]}

    def _check_method(self, method: Method, member: Setting) -> None:
        access = self._rows[member]["access"]
        # A plugin that does not say what it needs may only query.
        needed = method.spec.access or ("gradients" if is_built_in(method.spec.function) else "labels")
        if LEAST_FIRST.index(needed) > LEAST_FIRST.index(access):
            raise HarnessError(f"{method.attack.name} needs {needed}, but {member.name} {only_gives(access)}")
        if method.against.wrapper in method.against.fits and len(method.surrogate) > 1:
            raise HarnessError(
                f"{method.against.name} is fitted to one model, so an ensemble cannot adapt to it."
            )
        if reason := self._cannot_guard(method.against, member):
            raise HarnessError(f"An attack on {member.name} cannot adapt: {reason}.")

    def _check_accuracy(self, model: Setting) -> None:
        """A slow model would hold up the whole run, so it stops once enough images are right."""
        store, victim = self._store, self._rows[model]["id"]
        (none,) = store.add(schema.defenses, [self._records.defense(NONE, 0)])
        (clean,) = store.add(schema.methods, [CLEAN])
        first = dict(islice(self._source.samples.items(), _CHECKED_IMAGES))
        classes = len(self._rows[model]["classes"]) if self._is_classifier(model) else None
        answers = store.answers(clean, victim, none, first)
        waiting = [number for number in first if number not in answers]
        enough = _above_chance(len(first), classes)
        size = enough if self._footprints[model].is_slow else len(first)
        while waiting and sum(correct for _, correct in answers.values()) < enough:
            self._judge(model, (victim, none), clean, waiting[:size])
            answers, waiting = store.answers(clean, victim, none, first), waiting[size:]
        if answers and not self._plan.request.allow_low_accuracy:
            shifts = [answer - first[number].label for number, (answer, _) in answers.items()]
            _stop_near_chance(model.name, sum(correct for _, correct in answers.values()), shifts, classes)

    def _judge(self, model: Setting, column: Column, clean: int, samples: Sequence[int]) -> None:
        judge, images = Judge(model, NONE, 0, self.sizes.usual([model]), column), self._source.clean
        step = Step(None, [Branch("image", None, {column: judge})])
        with Sink(self._store) as sink:
            commit = partial(sink.put, Destination(clean, None, {"image": images}, {column[1]: "image"}))
            read = partial(self._source.read, {"image": images})
            run_jobs(self._backend, [Job(f"Checking {model.name}", step, samples, read, commit)])

    def _is_classifier(self, model: Setting) -> bool:
        return bool(self._rows[model]["task"] == Classifier.task.name)

    def _defenses_of(self, model: Setting) -> list[Chain]:
        reasons = {chain: self._cannot_guard(chain, model) for chain in self._plan.defenses}
        for chain, reason in reasons.items():
            if reason and model.name not in self._plan.optional:
                raise HarnessError(f"{model.name} cannot be defended: {reason}.")
            if reason:
                log.warning("Skipped: %s under %s. %s.", model.name, chain.name, reason)
        return [chain for chain, reason in reasons.items() if not reason]

    def _cannot_guard(self, chain: Chain, model: Setting) -> str | None:
        return chain.cannot_guard(
            self._loader.identity(model), self._is_classifier(model), bool(self._plan.goal)
        )


def _chance(class_count: int | None) -> float:
    return 1 / class_count if class_count else 0


def _above_chance(count: int, class_count: int | None) -> int:
    """The fewest right answers that are more than a tenth of the way from chance to perfect."""
    chance = _chance(class_count)
    return int(count * (chance + 0.1 * (1 - chance))) + 1


def _stop_near_chance(victim: str, correct: int, shifts: Sequence[int], class_count: int | None) -> None:
    """If clean accuracy is near chance, raise, or warn while there are too few images to be sure.

    `shifts` holds each answer minus its label. A model that says yes or no has no `class_count`,
    and is stopped only if it is almost never right.
    """
    count = len(shifts)
    if correct >= _above_chance(count, class_count):
        return
    if class_count is None:
        cause = "Likely causes: labels or pairs that belong to other images, or a threshold that is too high."
    elif class_count > 2 and shifts.count(-1) > count / 3:
        cause = (
            "Its answers are one below the labels, so the labels count from 1 in a format that counts from 0."
        )
    elif class_count > 2 and shifts.count(1) > count / 3:
        cause = (
            "Its answers are one above the labels, so the labels count from 0 in a format that counts from 1."
        )
    else:
        cause = (
            "Likely causes: labels that belong to other images, classes in another order than its outputs, "
            "a wrong mean or std, or untrained weights."
        )
    found = f"{victim} gets {correct} of {count} clean images right, which is near chance. {cause}"
    # A model that is only half way from chance to perfect would rarely do this badly.
    fair = (1 + _chance(class_count)) / 2
    if sum(comb(count, k) * fair**k * (1 - fair) ** (count - k) for k in range(correct + 1)) <= 0.02:
        raise HarnessError(f"{found} If the data is really this hard, pass --allow-low-accuracy.")
    log.warning("%s", found)
