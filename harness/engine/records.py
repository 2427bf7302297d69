"""The plan's parts as rows of the store, each under the key that decides whether it can be reused."""

import platform
import uuid
from collections.abc import Callable, Mapping
from functools import cache
from importlib.metadata import version
from typing import Any

from ..core.batch import Batch
from ..core.keys import digest
from ..core.text import with_settings
from ..defending.adaptive import AdaptiveSurrogate
from ..metrics.budget import Budget
from ..models.inspection import inspect_model
from ..models.surrogate import Surrogate
from ..models.tuning import tune, tune_for_gradients, tune_prior
from ..models.winograd import use_winograd
from ..planning.defenses import Chain
from ..planning.plan import Imported, Method, Plan
from ..planning.settings import Setting
from ..registry.code import digest_code
from ..registry.decorators import CONTROL
from ..storage.store import Store
from .describing import Describe
from .loader import Loader
from .stages import Adopt, Attack, Defend, Judge

Record = dict[str, Any]

_LIBRARIES = ("adversarial-harness", "torch", "timm", "transformers", "diffusers", "numpy", "pillow")
_NO_COMPONENT: Record = {"params": {}, "weights": {}, "prior": None, "code": None}
_NO_ATTACK: Record = {
    **_NO_COMPONENT,
    **dict.fromkeys(
        ("against", "control", "norm", "surrogate", "seed", "precision", "within", "strength", "audit")
    ),
    "members": [],
    "targeted": False,
    "from_noise": False,
}
CLEAN: Record = {**_NO_ATTACK, "key": "clean", "name": "clean"}


class Records:
    def __init__(self, plan: Plan, loader: Loader, store: Store | None) -> None:
        self._plan, self._request, self._loader, self._store = plan, plan.request, loader, store
        self.victim = cache(self._victim)
        self.stored = cache(self._stored)
        self._context = [plan.selection.context, plan.selection.dataset.naming, plan.goal and plan.goal.key]
        self._judge = Describe if plan.goal else Judge
        self._salts: set[str] = set()

    def method(self, method: Method | Imported, seed: int) -> Record:
        request = self._request
        if isinstance(method, Imported):
            own = {"name": method.name, "surrogate": method.surrogate, "code": digest(method.images)}
            members = [{"name": name, "weights": {}} for name in (method.surrogate or "").split("+") if name]
            key = self._salted(digest(own, self.channels(method), digest_code(Adopt.prepare)))
            return {**_NO_ATTACK, **own, "key": key, "members": members, "targeted": request.targeted}
        members = [self.victim(member) for member in method.surrogate]
        defense = self.defense(method.against, seed) if method.against.parts else None
        how = {
            **request.model_dump(include={"targeted", "precision", "audit"}),
            "seed": seed,
            "within": request.within or None,
            "norm": method.attack.norm,
            "from_noise": method.attack.from_noise,
        }
        settings = [method.attack, *method.surrogate, *method.against.parts]
        parts: list[Callable[..., Any]] = [Attack.prepare, Batch]
        parts += [Surrogate, tune_for_gradients] if members else []
        parts += [AdaptiveSurrogate] if defense else []
        parts += [Budget] if request.within else []
        inputs = [[each["key"] for each in members], defense and [defense["key"], request.eot]]
        earlier = sorted({each.attack.name for each in method.after} - {method.attack.name})
        key = digest(method.attack.key, inputs, how, self.channels(method), earlier, _code(settings, *parts))
        return {
            **_NO_ATTACK,
            **method.attack.row,
            **how,
            "key": self._salted(key),
            "control": method.spec.function.__name__ if method.attack.name == CONTROL else None,
            "against": defense and with_settings(defense["name"], {**defense["changed"], "eot": request.eot}),
            "surrogate": method.surrogate_name,
            "strength": method.found,
            "members": members,
        }

    def channels(self, source: Method | Imported) -> int:
        """One only where the data is grey, the models take one, and the attack has no need of colour."""
        method = source if isinstance(source, Method) else None
        if not self._plan.selection.grey or (
            method and (method.attack.priors or "colour" in method.spec.groups)
        ):
            return 3
        known = map(self.stored, (method and method.surrogate) or self._plan.victims)
        return max((each["channels"] for each in known if each), default=3)

    def _victim(self, victim: Setting) -> Record:
        weights, code = (
            self._loader.weights(victim),
            _code([victim], self._judge.prepare, Batch, inspect_model, tune),
        )
        key = digest(self._loader.identity(victim), self._context, code, self._request.untuned)
        # Weights that cannot be seen may have changed since the last run.
        key = self._salted(key, renew=None in weights.values() and not victim.version)
        weights = {name: each or victim.version or key for name, each in weights.items()}
        return {**victim.row, "key": key, "weights": weights, "changed": victim.changed}

    def _stored(self, victim: Setting) -> Mapping[str, Any] | None:
        return self._store.victim(self.victim(victim)["key"]) if self._store else None

    def defense(self, chain: Chain, seed: int) -> Record:
        if not chain.parts:
            return {**_NO_COMPONENT, "key": "none", "name": "none", "changed": {}, "seed": None}

        def merged(values: Callable[[Setting], Mapping[str, Any]]) -> Record:
            prefixed = len(chain.parts) > 1
            return {
                f"{part.name}.{key}" if prefixed else key: value
                for part in chain.parts
                for key, value in values(part).items()
            }

        def changed(part: Setting) -> Record:
            file, fit = chain.fits.get(part, (None, None))
            return part.changed | ({"weights": fit.label(file)} if file and fit else {})

        priors = "+".join(part.row["prior"] for part in chain.parts if part.priors)
        # A prior runs in the attacks' precision.
        how = [seed, priors and self._request.precision, _code([*chain.parts], Defend.prepare, Batch)]
        return {
            "key": self._salted(digest([part.key for part in chain.parts], how)),
            "name": chain.name,
            "params": merged(lambda part: part.params),
            "weights": merged(lambda part: part.weights),
            "changed": ({"prior": priors} if priors else {}) | merged(changed),
            "prior": priors or None,
            "code": "+".join(part.code for part in chain.parts),
            "seed": seed,
        }

    def _salted(self, key: str, renew: bool = False) -> str:
        """A new salt has the work done again, and leaves old results be. An unfinished run keeps its."""
        choices, name = self._loader.facts.choices, f"salt {key}"
        if (renew or self._request.fresh) and not choices.get(name, {}).get("unfinished"):
            choices[name] = {"salt": uuid.uuid4().hex, "unfinished": True}
        if name not in choices:
            return key
        self._salts.add(name)
        return digest(key, choices[name]["salt"])

    def finish(self) -> None:
        for name in self._salts:
            self._loader.facts.choices[name] = {"salt": self._loader.facts.choices[name]["salt"]}

    def selection(self) -> Record:
        selection = self._plan.selection
        height, width = selection.shape
        view = {**selection.view._asdict(), "size": width, "height": None if height == width else height}
        return {"dataset": selection.name, "source": selection.source, "offset": selection.offset, **view}

    def provenance(self) -> Record:
        seeds = self._request.seed
        return {
            "device": self._plan.hardware.name,
            "python": platform.python_version(),
            "libraries": {name: version(name) for name in _LIBRARIES},
            **self._request.model_dump(include={"config", "left_out", "preset", "precision", "batch_size"}),
            "seed": seeds if len(seeds) > 1 else seeds[0],
            "tuning": self._loader.tunings,
            "requests": self._loader.sent(),
        }


def _code(settings: list[Setting], *parts: Callable[..., Any]) -> str:
    priors: list[Callable[..., Any]] = [tune_prior, use_winograd] * any(each.priors for each in settings)
    return digest_code(*(code for each in settings for code in each.codes), *parts, *priors)
