"""The plan's parts as rows of the store, each under the key that decides whether it can be reused."""

import platform
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from ..keys import VERSIONS, digest
from ..registry.decorators import CONTROL
from .plan import Imported, Method, Plan
from .settings import Setting

Record = dict[str, Any]

_LIBRARIES = (
    "adversarial-harness",
    "torch",
    "timm",
    "transformers",
    "diffusers",
    "torchmetrics",
    "numpy",
    "pillow",
)
_NO_COMPONENT: Record = {"params": {}, "weights": {}, "prior": None, "code": None}
_NO_ATTACK: Record = {
    **_NO_COMPONENT,
    **dict.fromkeys(("control", "norm", "surrogate", "seed", "precision")),
    "members": [],
    "targeted": False,
    "adaptive": False,
    "from_noise": False,
}


class Records:
    def __init__(self, plan: Plan, state_of: Callable[[Setting], str]) -> None:
        self._plan = plan
        self._request = plan.request
        self._state_of = state_of

    def clean(self) -> Record:
        return {**_NO_ATTACK, "key": "clean", "name": "clean"}

    def method(self, method: Method | Imported) -> Record:
        if isinstance(method, Imported):
            code = digest(method.images)
            own = {"name": method.name, "surrogate": method.surrogate, "code": code}
            members = [{"name": name, "weights": {}} for name in (method.surrogate or "").split("+") if name]
            return {
                **_NO_ATTACK,
                **own,
                "key": digest(own),
                "members": members,
                "targeted": self._request.targeted,
            }
        members = [self.victim(member) for member in method.surrogate]
        how = {
            "targeted": self._request.targeted,
            "seed": self._request.seed,
            "precision": self._request.precision,
        }
        norm = method.spec.norm if "epsilon" in method.attack.values else None
        versions = [VERSIONS[part] for part in ("rng", "rounding", "tasks")]
        return {
            **_NO_ATTACK,
            **method.attack.row,
            **how,
            "key": digest(method.attack.key, [member["key"] for member in members], how, norm, versions),
            "control": method.spec.function.__name__ if method.attack.name == CONTROL else None,
            "norm": norm,
            "from_noise": method.attack.from_noise,
            "surrogate": method.surrogate_name,
            "members": members,
        }

    def victim(self, victim: Setting) -> Record:
        weights = victim.weights if victim.checkpoints else {"state": self._state_of(victim)}
        key = digest(victim.key, weights, self._plan.selection.context, VERSIONS["tasks"])
        return {**victim.row, "key": key, "weights": weights, "changed": victim.changed}

    def defense(self, defense: Setting | None) -> Record:
        if defense is None:
            return {**_NO_COMPONENT, "key": "none", "name": "none", "changed": {}, "seed": None}
        key = digest(defense.key, self._request.seed, VERSIONS["rng"], VERSIONS["rounding"])
        return {**defense.row, "key": key, "changed": defense.changed, "seed": self._request.seed}

    def selection(self) -> Record:
        selection = self._plan.selection
        view = {"offset": selection.offset, **selection.view._asdict()}
        return {
            "key": selection.key,
            "dataset": selection.name,
            "source": selection.source,
            **view,
        }

    def provenance(self) -> Record:
        return {
            "device": self._plan.hardware.name,
            "python": platform.python_version(),
            "libraries": {name: version(name) for name in _LIBRARIES},
            "numerics": VERSIONS,
            **self._request.model_dump(include={"preset", "precision", "seed", "batch_size"}),
        }
