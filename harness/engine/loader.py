"""Loading the models that stages need, and keeping idle ones while memory allows."""

from bdb import BdbQuit
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain as joined
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from ..core.errors import HarnessError, Unusable, located
from ..core.goal import Goal
from ..core.keys import digest
from ..core.naming import Naming
from ..core.png import Pixels
from ..core.progress import progress
from ..core.weights import Checkpoint, without_secrets
from ..data.selection import Selection
from ..defending.adaptive import AdaptiveSurrogate
from ..defending.chain import Transform, Wrapper
from ..defending.fitted import fitted_to
from ..diffusion.prior import Prior
from ..metrics.budget import Budget
from ..models.checkpoints import explain
from ..models.describer import Describer
from ..models.embedder import Embedder
from ..models.hardware import Hardware
from ..models.inspection import fixed_images, inspect_model
from ..models.model import Model
from ..models.surrogate import Surrogate
from ..models.tuning import Tuning, tune, tune_for_gradients, tune_prior
from ..models.winograd import use_winograd
from ..pixels import from_bytes, in_colour
from ..planning.defenses import Chain
from ..planning.settings import Setting
from ..registry.code import digest_code
from ..registry.components import compare_pairs

Module = TypeVar("Module", bound=nn.Module)

_NEGLIGIBLE_BYTES = 2**16


@dataclass
class Facts:
    """What the driver has settled, so that every worker's models are the same ones."""

    naming: Naming = field(default_factory=Naming)
    photos: Sequence[Pixels] = ()
    """A few of the dataset's, to try models on."""
    tuned: bool = True
    goal: Goal | None = None
    calibrations: dict[str, dict[str, float]] = field(default_factory=dict)
    """By setting, each Embedder's threshold. One that the store has is put here, and not measured again."""
    states: dict[str, str | None] = field(default_factory=dict)
    choices: dict[str, Any] = field(default_factory=dict)
    """What was found by trying. The store keeps it, so that a resumed run chooses the same."""

    @property
    def key(self) -> str:
        """Models that were loaded under one serve under any other with the same key."""
        return digest(self.naming, self.tuned, self.goal and self.goal.key)


class Loader:
    def __init__(
        self, hardware: Hardware, selection: Selection | None = None, elsewhere: bool = False
    ) -> None:
        """`elsewhere` says that checkpoints were located by another process, perhaps on another machine."""
        self.hardware, self._selection = hardware, selection
        self.facts = Facts(selection.dataset.naming) if selection else Facts()
        self.requests: Counter[str] = Counter()
        """The images that other loaders have sent to each served model."""
        self.tunings: dict[str, Tuning] = {}
        self._fetch = cache(Checkpoint.fetch_again) if elsewhere else Checkpoint.fetch
        self._cache: dict[tuple[object, ...], tuple[nn.Module, int]] = {}
        self._held: set[object] = set()
        self._served: list[tuple[str, Model]] = []

    def hold(self, settings: Sequence[Setting]) -> None:
        """Keep these and their priors loaded, in place of those that were held before."""
        self._held = {each.key for setting in settings for each in (setting, *setting.priors.values())}

    def unload(self) -> None:
        self._cache.clear()

    def photos(self) -> Tensor:
        if not self.facts.photos and self._selection and self._selection.dataset.has_photos:
            first = [each for sample in self._selection.samples[:2] for each in self._selection.read(sample)]
            self.facts.photos = [each for each in first[:2] if each.shape == first[0].shape]
        if not self.facts.photos:
            return fixed_images(torch.empty(0, 3, 224, 224, device=self.hardware.device))[:2]
        return from_bytes(self.facts.photos, self.hardware.device)

    def sent(self) -> Counter[str]:
        """The images sent to each model that counts them."""
        return sum((Counter({name: model.requests}) for name, model in self._served), self.requests)

    def victim(self, setting: Setting) -> Model:
        def load() -> Model:
            model, photos = self._built(setting), self.photos()
            del self._cache["built", setting.key]
            self._served += [(setting.name, model)] if model.access != "gradients" else []
            with _loading(setting.name):
                model.module.to(model.dtype)
                model.to(self.hardware.device).eval().requires_grad_(False)
                inspect_model(model, self.facts.naming, photos)
                return self._tuned(setting, "victim", partial(tune, model, photos))

        model, calibrations = self._cached(("victim", setting.key), load), self.facts.calibrations
        if isinstance(model, Embedder) and self._selection and setting.key not in calibrations:
            calibrations[setting.key] = self._calibrate(model, setting.name, self._selection)
        if isinstance(model, Embedder) and setting.key in calibrations:
            model.threshold = calibrations[setting.key]["threshold"]
        return model

    def _built(self, setting: Setting) -> Model:
        """As its function gives it, before it is called or changed."""

        def load() -> Model:
            with _loading(setting.name, [*map(self._fetch, setting.checkpoints.values())]):
                component, goal = setting.component, self.facts.goal
                model: object = component.function(
                    *[self.facts.naming.classes, goal][: component.positional], **self.arguments(setting)
                )
                if not isinstance(model, Model):
                    raise Unusable(
                        f"It must return a harness.Classifier or the like, not a {type(model).__name__}."
                    )
                if isinstance(model, Embedder) != compare_pairs([component]):
                    raise Unusable("An Embedder, and nothing else, is registered with pairs=True.")
                if isinstance(model, Describer) != bool(goal):
                    raise Unusable("Under --prompt or --target, and only then, a model must work on words.")
                if isinstance(model, Describer) and goal:
                    model.goal, model.classes = goal, [each or "the target image" for each in goal.texts]
                state = None if setting.checkpoints else model.fingerprint()
                if self.facts.states.setdefault(setting.key, state) != state:
                    raise Unusable("Its weights differ from one load to the next.")
                return model

        return self._cached(("built", setting.key), load)

    def _tuned(self, setting: Setting, role: str, tuner: Callable[..., tuple[Model, Tuning]]) -> Model:
        where = [self.hardware.name.partition(",")[0], self.hardware.precision, self.photos().shape[1:]]
        key = digest(
            role, self.identity(setting), where, digest_code(tune, tune_for_gradients), self.facts.tuned
        )
        model, self.facts.choices[key] = tuner(self.facts.choices.get(key), self.facts.tuned)
        self.tunings[f"{setting.name} as {role}"] = self.facts.choices[key]
        return model

    @torch.no_grad()
    def _calibrate(self, model: Embedder, name: str, selection: Selection) -> dict[str, float]:
        if model.threshold is not None:
            return {"threshold": model.threshold}
        faces, embeddings = selection.dataset.faces, {}
        with progress(f"Calibrating {name}", len(faces)) as advance, _loading(name):
            for index in range(len(faces)):
                if (pixels := selection.read_face(index)) is not None:
                    embeddings[index] = model(from_bytes([pixels], self.hardware.device)).cpu()
                advance(1)
            place = {index: position for position, index in enumerate(embeddings)}
            attacked = [
                (place[a], place[b]) for a, b in selection.dataset.attacked if a in place and b in place
            ]
            people = torch.tensor([faces[index].person for index in embeddings])
            return model.calibrate(torch.cat(list(embeddings.values())), people, attacked)

    def weights(self, victim: Setting) -> Mapping[str, str | None]:
        """Its checkpoints, or else a digest of its state, which is None if that cannot be seen."""
        if not victim.checkpoints and victim.key not in self.facts.states:
            self._built(victim)
        return victim.weights if victim.checkpoints else {"state": self.facts.states[victim.key]}

    def identity(self, victim: Setting) -> str:
        """A digest of its code, parameters and weights."""
        return digest(victim.key, self.weights(victim))

    def transforms(self, chain: Chain) -> list[Transform]:
        return [self._defense(part) for part in chain.transforms]

    def wrapper(self, chain: Chain, victim: Setting) -> tuple[Wrapper | None, dict[str, Tensor]]:
        """The chain's wrapper, and what it has fitted to this victim."""
        if chain.wrapper is None:
            return None, {}
        fit = chain.fits.get(chain.wrapper)
        state = fitted_to(self.identity(victim), fit[0]) if fit else {}
        return self._defense(chain.wrapper), {
            name: each.to(self.hardware.device) for name, each in state.items()
        }

    def _defense(self, setting: Setting) -> Callable[..., Any]:
        function, arguments = setting.component.function, self.arguments(setting)
        return lambda images, *more: function(in_colour(images), *more, **arguments)

    def surrogate(self, members: tuple[Setting, ...]) -> Surrogate:
        def tuned(member: Setting) -> Model:
            tuner = partial(tune_for_gradients, self.victim(member), self.photos(), self.hardware.dtype)
            return self._tuned(member, "surrogate", tuner)

        def load() -> Surrogate:
            models = [tuned(each) for each in members]
            if len({(model.task.name, len(model.classes or ())) for model in models}) > 1:
                raise HarnessError(
                    f"The ensemble {'+'.join(each.name for each in members)} mixes tasks or classes."
                )
            return Surrogate(models)

        return self._cached(("surrogate", *(each.key for each in members)), load)

    def defended(self, members: tuple[Setting, ...], chain: Chain, draws: int | None) -> Surrogate:
        """The surrogate behind the chain."""
        if not chain.parts:
            return self.surrogate(members)
        models, (wrapper, fitted) = self.surrogate(members).models, self.wrapper(chain, members[0])
        return AdaptiveSurrogate(models, self.transforms(chain), wrapper, fitted, draws or 1)

    def prior(self, setting: Setting) -> Prior:
        def load() -> Prior:
            with _loading(setting.name):
                prior: Prior = setting.component.function(**self.arguments(setting))
            prior = tune_prior(prior, self.hardware.device, self.hardware.dtype)
            if self.facts.tuned:
                use_winograd(prior.denoiser)
            return prior

        return self._cached(("prior", setting.key), load)

    def metric(self, network: type[nn.Module]) -> nn.Module:
        def load() -> nn.Module:
            with _loading(network.__name__):
                return network().eval().to(self.hardware.device)

        return self._cached(("metric", network), load)

    def budget(self, bounds: Mapping[str, float]) -> Budget:
        return Budget(bounds, self.metric)

    def arguments(self, setting: Setting) -> dict[str, Any]:
        """What its function is called with: local paths for checkpoints, and loaded priors."""
        paths = {name: self._fetch(checkpoint) for name, checkpoint in setting.checkpoints.items()}
        return {
            **setting.values,
            **paths,
            **{name: self.prior(each) for name, each in setting.priors.items()},
        }

    def _cached(self, key: tuple[object, ...], load: Callable[[], Module]) -> Module:
        if key not in self._cache:
            for idle in [each for each in self._cache if not {*self._held, *key[1:]}.issuperset(each[1:])]:
                is_full = sum(size for _, size in self._cache.values()) > self.hardware.cache_bytes
                if is_full and self._cache[idle][1] > _NEGLIGIBLE_BYTES:
                    del self._cache[idle]
            module = load()
            self._cache[key] = module, weight_bytes(module)
        self._cache[key] = self._cache.pop(key)  # the most recently used is last
        return cast(Module, self._cache[key][0])


def weight_bytes(module: nn.Module) -> int:
    return sum(each.nbytes for each in joined(module.parameters(), module.buffers()) if not each.is_sparse)


@contextmanager
def _loading(name: str, files: Iterable[Path] = ()) -> Iterator[None]:
    try:
        # Layers that a loader leaves at their initial values must be the same at every load.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            yield
    except BdbQuit:
        raise
    except Exception as error:
        cause = explain(error, list(files)) or located(error)
        raise Unusable(f"{name}: {without_secrets(cause)[:700]}") from error
