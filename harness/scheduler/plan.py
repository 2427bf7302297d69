"""Crossing attacks × settings × surrogates × defenses × victims. Nothing is loaded or written here."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

from .. import registry
from ..data.selection import Selection, View, select
from ..errors import HarnessError, Unusable
from ..models.hardware import Hardware
from ..models.weights import Checkpoint
from ..registry import Attack, Victim
from ..registry.components import compare_pairs
from .defenses import NONE, Chain, plan_chains
from .request import Request
from .settings import Configurator, Setting

log = logging.getLogger(__name__)

MOST_CELLS = 100_000
_EOT_DRAWS = {"small": 4, "paper": 20}
DEFAULT_SURROGATES = ("mobilenet-v2", "dinov2-s")
"""For single images, and for pairs."""


@dataclass(frozen=True, eq=False)
class Method:
    """One way of making an image from each sample."""

    attack: Setting
    surrogate: tuple[Setting, ...]
    control: "Method | None" = None
    against: Chain = NONE
    """The defense that its surrogate includes."""

    @property
    def spec(self) -> Attack:
        assert isinstance(self.attack.component, Attack)
        return self.attack.component

    @property
    def surrogate_name(self) -> str | None:
        return "+".join(member.name for member in self.surrogate) or None

    @property
    def label(self) -> str:
        return (
            self.attack.name
            + (f" on {self.surrogate_name}" if self.surrogate else "")
            + f", through {self.against.name}" * bool(self.against.parts)
        )


@dataclass(frozen=True, eq=False)
class Imported:
    """Images made by other code, as `harness import` stored them."""

    name: str
    surrogate: str | None
    images: Mapping[str, str]

    @property
    def label(self) -> str:
        return f"{self.name}, imported"


@dataclass(frozen=True)
class Plan:
    request: Request
    """With every default spelled out."""
    hardware: Hardware
    selection: Selection
    methods: dict[Method, list[Chain]]
    """Each with the defenses that its images are judged under."""
    imported: list[Imported]
    victims: list[Setting]
    optional: frozenset[str]
    """The victims that came through a group, and are skipped if they cannot take part."""
    defenses: list[Chain]

    @cached_property
    def models(self) -> list[Setting]:
        """Every victim and surrogate, once."""
        members = [member for method in self.methods for member in method.surrogate]
        return list(dict.fromkeys([*self.victims, *members]))

    @property
    def sources(self) -> dict[Method | Imported, list[Chain]]:
        """Everything that gives images, with the defenses that they are judged under."""
        return dict([*self.methods.items(), *((each, self.defenses) for each in self.imported)])

    @property
    def attacks_and_defenses(self) -> list[Setting]:
        return [
            *(method.attack for method in self.methods),
            *(part for chain in self.defenses for part in chain.parts),
        ]

    @property
    def downloads(self) -> list[Checkpoint]:
        settings = [*self.models, *self.attacks_and_defenses]
        needed = {each.fingerprint: each for setting in settings for each in setting.all_checkpoints()}
        return [checkpoint for checkpoint in needed.values() if checkpoint.download_bytes]


def make_plan(request: Request, imports: Mapping[tuple[str, str], Imported], workspace: Path) -> Plan:
    """`imports` holds what has been imported, by name and by the source of its dataset."""
    registry.load_plugins(request.plugin)
    hardware = Hardware.choose(request.device, request.precision, request.batch_size)
    preset = request.preset or hardware.preset
    selection = select(
        request.dataset,
        View(request.size, request.crop, detect_faces=not request.whole_faces),
        offset=request.offset,
        limit=request.limit,
        pairs=_asks_for_pairs(request),
        target_seed=request.seed if request.targeted else None,
    )
    if not request.surrogate:
        request = request.model_copy(
            update={"surrogate": [DEFAULT_SURROGATES[bool(selection.dataset.faces)]]}
        )
    planner = _Planner(request, Configurator(request.set, preset), selection)
    imported_names = {name for name, _ in imports} - registry.everything("attack").keys()
    for member in (each for ensemble in request.surrogate or () for each in ensemble.split("+")):
        registry.find("victim", member.strip())  # a typo is an error even if no attack needs a surrogate
    defenses = list(plan_chains(request.defenses, planner.configurator, selection, workspace))
    if request.adaptive and not any(chain.parts for chain in defenses):
        raise HarnessError("--adaptive needs --defenses to adapt to.")
    if request.eot and not request.adaptive:
        raise HarnessError("--eot applies only with --adaptive.")
    methods = planner.methods(
        [name for name in request.attack if name not in imported_names], [*imported_names], defenses
    )
    victims, optional = planner.victims()
    planner.configurator.check_all_used()
    if sum(map(len, methods.values())) * len(victims) > MOST_CELLS:
        raise HarnessError(f"This grid has more than {MOST_CELLS:,} cells, the limit for one run. Split it.")
    imported = []
    for name in (name for name in request.attack if name in imported_names):
        if (name, selection.source) not in imports:
            source = next(source for other, source in imports if other == name)
            raise HarnessError(f"{name} was imported for another dataset. Run it with --dataset {source}.")
        imported.append(imports[name, selection.source])
    spelled: dict[str, Any] = {
        "dataset": selection.source,
        "preset": preset,
        "eot": (request.eot or _EOT_DRAWS[preset]) if request.adaptive else None,
        "precision": hardware.precision,
        "device": str(hardware.device),
        "batch_size": hardware.batch_size,
        "plugin": [Path(path).expanduser().resolve() for path in request.plugin],
        "set": planner.configurator.spelled,
    }
    return Plan(
        request.model_copy(update=spelled),
        hardware,
        selection,
        methods,
        imported,
        victims,
        optional,
        defenses,
    )


def _asks_for_pairs(request: Request) -> bool:
    """Folders of people look like folders of classes, so the models that are named decide."""
    names = [
        *request.victims,
        *(member for ensemble in request.surrogate or () for member in ensemble.split("+")),
    ]
    groups, victims = registry.groups(), registry.everything("victim")
    return compare_pairs(
        [each for name in names for each in groups.get(name, [victims[name]] if name in victims else [])]
    )


class _Planner:
    def __init__(self, request: Request, configurator: Configurator, selection: Selection) -> None:
        self.request = request
        self.selection = selection
        self.configurator = configurator
        self._models: dict[str, list[Setting]] = {}

    def methods(
        self, names: list[str], imported: list[str], defenses: list[Chain]
    ) -> dict[Method, list[Chain]]:
        """Grouped by surrogate and prior, so that each loads as seldom as possible."""
        distinct: dict[object, Method] = {}
        under: dict[Method, list[Chain]] = {}

        def add(method: Method, chain: Chain) -> Method:
            if not method.spec.uses_surrogate:
                method = replace(method, surrogate=(), against=NONE)
            method = distinct.setdefault((method.attack.key, method.surrogate, method.against), method)
            under[method] = list(dict.fromkeys([*under.get(method, ()), chain]))
            return method

        goal = "targeted" if self.request.targeted else "untargeted"
        for attack in self._attacks(names, imported, goal):
            if goal not in attack.goals:
                raise HarnessError(
                    f"{attack.name} cannot run {goal}. It supports: {', '.join(attack.goals)}."
                )
            for setting in self._settings(attack):
                off = self.configurator.control(attack.control, setting) if attack.control else None
                for surrogate, chain in product(self._surrogates(attack), defenses):
                    control = add(Method(off, surrogate), chain) if off else None
                    add(Method(setting, surrogate, control, chain if self.request.adaptive else NONE), chain)
        order = sorted(under, key=lambda each: (each.surrogate_name or "", each.attack.row["prior"] or ""))
        return {method: under[method] for method in order}

    def _attacks(self, names: list[str], imported: list[str], goal: str) -> Iterator[Attack]:
        """A group leaves out the attacks that cannot run as asked. One that is named is refused instead."""
        everyone = [
            each
            for each in registry.everything("attack").values()
            if isinstance(each, Attack) and not each.member
        ]
        groups = {
            "all": everyone,
            "bounded": [each for each in everyone if "epsilon" in each.parameters],
            "diffusion": [each for each in everyone if any(p.is_prior for p in each.parameters.values())],
        }
        for name in names:
            if name not in groups:
                attack = registry.find("attack", name, also=[*imported, *groups])
                assert isinstance(attack, Attack)
                yield attack
            for attack in groups.get(name, ()):
                if goal in attack.goals and not (attack.from_noise and self.configurator.preset == "small"):
                    yield attack
                else:
                    log.warning(
                        "Skipped: %s, which cannot run %s on the %s preset's priors.",
                        attack.name,
                        goal,
                        self.configurator.preset,
                    )

    def _settings(self, attack: Attack) -> list[Setting]:
        photos = self.selection.dataset.has_photos
        no_reference = {} if photos or "reference" not in attack.parameters else {"reference": False}
        settings = self.configurator.settings(attack, **no_reference)
        if not photos and not all(setting.from_noise for setting in settings):
            raise HarnessError(
                f"{attack.name} changes photos, and the dataset {self.selection.name} has none."
            )
        if not attack.control and any(setting.from_noise for setting in settings):
            raise HarnessError(
                f"{attack.name} generates from noise, so it needs a control to be scored against."
            )
        return settings

    def _surrogates(self, attack: Attack) -> Iterator[tuple[Setting, ...]]:
        if not attack.uses_surrogate:
            yield ()
            return
        for ensemble in self.request.surrogate or ():
            yield from product(*(self._model(name.strip()) for name in sorted(ensemble.split("+"))))

    def victims(self) -> tuple[list[Setting], frozenset[str]]:
        groups = registry.groups()
        everyone = [
            each
            for each in registry.everything("victim").values()
            if isinstance(each, Victim)
            and not each.member
            and each.pairs == bool(self.selection.dataset.faces)
        ]
        groups["all"] = [each for each in everyone if not each.large or self.configurator.preset != "small"]
        if "all" in self.request.victims and (left_out := len(everyone) - len(groups["all"])):
            log.info(
                "The small preset leaves %d larger victims out of `all`. Name them, or use --preset paper.",
                left_out,
            )
        named = [name for name in self.request.victims if name not in groups]
        for name in named:
            self._model(name)
        settings: list[Setting] = []
        for entry in self.request.victims:
            for name in [each.name for each in groups[entry]] if entry in groups else [entry]:
                try:
                    settings += self._model(name)
                except Unusable as error:
                    log.warning("Skipped: %s", error)
        if not settings:
            raise HarnessError("None of the victims can be had.")
        return list(dict.fromkeys(settings)), frozenset(setting.name for setting in settings).difference(
            named
        )

    def _model(self, name: str) -> list[Setting]:
        if name not in self._models:
            victim = registry.find("victim", name, also=["all", *registry.groups()])
            if compare_pairs([victim]) != bool(self.selection.dataset.faces):
                needed = "pairs of faces" if compare_pairs([victim]) else "images with classes"
                raise Unusable(
                    f"{name}: It needs a dataset of {needed}, and {self.selection.name} was not read as one."
                )
            try:
                self._models[name] = self.configurator.settings(victim)
            except Unusable as error:
                option = next(each.name for each in victim.parameters.values() if each.weights)
                raise Unusable(f"{name}: {error} A local copy goes in --set {option}=PATH.") from error
        return self._models[name]
