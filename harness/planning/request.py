"""What the user asked for, from the command line, from Python or from a config file."""

import json
import os
import re
import shlex
import tomllib
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    InstanceOf,
    ValidationError,
)

from ..core.errors import HarnessError, unknown
from ..core.weights import without_secrets
from ..data.images import MOST_PIXELS_A_SIDE
from ..metrics import METRICS
from ..metrics.budget import BOUNDABLE
from ..papers import CONFIGS
from ..registry import Component
from .objects import name_objects

MOST_SEEDS = 100


def _names(value: Any) -> Any:
    """ "a,b", ["a,b"] and ["a", "b"] all mean the same."""
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        return value
    return list(dict.fromkeys(name.strip() for item in items for name in item.split(",") if name.strip()))


def _metrics(names: list[str]) -> list[str]:
    if strangers := [name for name in names if name not in (*METRICS, "all")]:
        raise unknown("metric", strangers[0], METRICS)
    return list(METRICS) if "all" in names else names


def _seeds(value: Any) -> Any:
    items = value if isinstance(value, list | tuple | range) else [value]
    return [part.strip() for item in items for part in str(item).split(",")]


def parse_size(value: Any) -> Any:
    """A side, or a height and a width as in "32x64"."""
    sides = re.split("[x×,]", value.lower()) if isinstance(value, str) else value
    return sides[0] if isinstance(sides, list | tuple) and len(sides) == 1 else sides


def _bounds(value: Any) -> Any:
    """From "ssim=0.92,psnr=26" or a mapping."""
    if not isinstance(value, Mapping):
        value = dict(text.partition("=")[::2] for text in _names(value))
    bounds = {}
    for name, bound in value.items():
        if (metric := name.strip().lower()) not in BOUNDABLE:
            raise unknown("metric for --within", name, BOUNDABLE)
        try:
            bounds[metric] = float(Fraction(str(bound).strip()))
        except (ValueError, ZeroDivisionError):
            raise HarnessError(
                f"--within takes METRIC=BOUND, such as ssim=0.92, not {name}={bound}."
            ) from None
        if not (most := BOUNDABLE[metric]) > bounds[metric] > 0:
            raise HarnessError(f"--within {metric} must lie between 0 and {most:g}, not at {bound}.")
    return dict(sorted(bounds.items()))


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike) else value


def parse_sweeps(value: Any) -> Any:
    """Each NAME.PARAM with its values, from `--set` text, a flat mapping or a table per name."""
    sweeps: dict[str, list[Any]] = {}
    if isinstance(value, Mapping):
        for key, item in value.items():
            pairs = (
                [(f"{key}.{k}", v) for k, v in item.items()] if isinstance(item, Mapping) else [(key, item)]
            )
            sweeps |= {name: each if isinstance(each, list) else [each] for name, each in pairs}
        return sweeps
    for text in _listed(value):
        key, equals, values = text.partition("=")
        if not equals or not values.strip():
            raise HarnessError(f"--set takes NAME.PARAM=VALUE, not {text!r}.")
        # Commas inside brackets or double quotes belong to the value.
        parts = re.findall(r'(?:\[[^\]]*\]|"(?:\\.|[^"\\])*"|[^,])+', values)
        sweeps.setdefault(key.strip(), []).extend(part.strip() for part in parts)
    return sweeps


Names = Annotated[list[str], BeforeValidator(_names), Field(min_length=1)]
Side = Annotated[int, Field(ge=8, le=MOST_PIXELS_A_SIDE)]
Words = Annotated[str, Field(pattern=r"\S", max_length=10_000)]
Seeds = Annotated[
    list[Annotated[int, Field(ge=0, lt=2**63)]],
    BeforeValidator(_seeds),
    AfterValidator(lambda seeds: list(dict.fromkeys(seeds))),
    Field(min_length=1, max_length=MOST_SEEDS),
]


class Request(BaseModel):
    """The fields are the options of `harness run`."""

    model_config = ConfigDict(frozen=True)

    attack: Names
    victims: Names
    surrogate: Names | None = None
    defenses: Names = ["none"]
    dataset: Annotated[
        Any, BeforeValidator(lambda given: str(given) if isinstance(given, Path) else given)
    ] = "sample"
    """A name, a path, or data in memory."""
    limit: Annotated[int, Field(ge=1)] | None = None
    offset: Annotated[int, Field(ge=0)] = 0
    size: Annotated[Side | tuple[Side, Side], BeforeValidator(parse_size)] | None = None
    crop: bool = False
    whole_faces: bool = False
    targeted: bool = False
    prompt: Words | None = None
    target: Words | None = None
    target_image: Path | None = None
    adaptive: bool = False
    eot: Annotated[int, Field(ge=1)] | None = None
    within: Annotated[dict[str, float], BeforeValidator(_bounds)] = {}
    metrics: Annotated[list[str], BeforeValidator(_names), AfterValidator(_metrics)] = []
    preset: Literal["small", "paper"] | None = None
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    device: str | None = None
    seed: Seeds = [0]
    batch_size: Annotated[int, Field(ge=1)] | None = None
    workers: Annotated[int, Field(ge=1)] | None = None
    cluster: str | None = None
    allow_low_accuracy: bool = False
    untuned: bool = False
    fresh: bool = False
    plugin: Annotated[list[Path], BeforeValidator(_listed)] = []
    set: Annotated[dict[str, Annotated[list[Any], Field(min_length=1)]], BeforeValidator(parse_sweeps)] = {}

    config: str | None = None
    """The name of the config that it came from."""
    fit: dict[str, Any] = {}
    """In a config, the `dataset`, `offset` and `limit` of the images to fit its defenses on first."""
    left_out: dict[str, str] = {}
    """What its table could not run, and why."""
    audit: bool = False
    """Each victim is its own surrogate, and an image that is broken is not attacked again."""
    objects: dict[str, InstanceOf[Component]] = {}
    """The attacks and victims that were passed as Python objects, by the names that they were given."""

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Request":
        options = name_objects(options)
        for name in options.keys() - cls.model_fields.keys():
            raise unknown("option", name, cls.model_fields)
        try:
            return cls.model_validate({name: value for name, value in options.items() if value is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            flag = _flag(str(problem["loc"][0]))
            if problem["type"] == "missing":
                raise HarnessError(f"{flag} is required. `harness list` shows the choices.") from error
            raise HarnessError(f"{flag} cannot be {problem['input']!r}. {problem['msg']}.") from error

    @property
    def wants_words(self) -> bool:
        return bool(self.prompt or self.target or self.target_image)

    @property
    def command(self) -> str:
        words = ["harness", "run"]
        for name, value in self:
            if name in ("config", "fit", "left_out", "audit", "objects"):
                continue
            if name == "set":
                arguments = [f"{key}={','.join(map(_spell, values))}" for key, values in value.items()]
            elif name == "plugin":
                arguments = [str(path) for path in value]
            elif name == "within":
                arguments = [f"{metric}={_spell(bound)}" for metric, bound in value.items()]
            elif name == "size" and isinstance(value, tuple):
                arguments = ["{}x{}".format(*value)]
            elif isinstance(value, bool):
                words += [_flag(name)] if value else []
                continue
            else:
                arguments = (
                    []
                    if value in (None, [])
                    else [",".join(map(str, value)) if isinstance(value, list) else str(value)]
                )
            words += [word for argument in arguments for word in (_flag(name), without_secrets(argument))]
        return shlex.join(words)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _spell(value: Any) -> str:
    """A JSON value as `--set` reads it back."""
    if isinstance(value, str) and re.fullmatch(r"[A-Za-z/~][\w./:~-]*", value):
        return value
    if (
        isinstance(value, float)
        and 0 < value < 1
        and len(repr(value)) > 8
        and round(value * 255) / 255 == value
    ):
        return f"{round(value * 255)}/255"
    return json.dumps(value, separators=(",", ":"), default=str)


def spell_sweeps(sweeps: Mapping[str, list[Any]]) -> list[str]:
    """The `--set` arguments for sweeps whose text no parameter has read yet, such as `[0.5,0.5,0.5]`."""

    def spell(value: Any) -> str:
        is_whole = isinstance(value, str) and value.strip() and parse_sweeps(f"a={value}") == {"a": [value]}
        return str(value) if is_whole else _spell(value)

    return [without_secrets(f"{key}={','.join(map(spell, values))}") for key, values in sweeps.items()]


def read_requests(config: Path | None, options: Mapping[str, Any]) -> list[Request]:
    """One request for each [[run]] of the config. Options given directly override the file's."""
    given = {name: value for name, value in options.items() if value is not None}
    if config is None:
        return [Request.of(given)]
    config = config if config.exists() else CONFIGS.get(str(config), config)
    try:
        shared = tomllib.loads(config.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        papers = (
            f" The papers' own are: {', '.join(CONFIGS)}." if isinstance(error, FileNotFoundError) else ""
        )
        raise HarnessError(f"The config {config} cannot be read as UTF-8 TOML: {error}.{papers}") from error
    shared, given = _beside(config, shared), given | {"config": config.stem}
    if not isinstance(small := shared.pop("small", {}), dict):
        raise HarnessError(f"In {config}, write [small] in single brackets.")
    if (shared | given).get("preset") == "small":
        shared = _merged(shared, _beside(config, small))
    runs = shared.pop("run", [{}])
    if not isinstance(runs, list) or not all(isinstance(run, dict) for run in runs):
        raise HarnessError(f"In {config}, begin each run with [[run]], in double brackets.")
    return [Request.of(_merged(shared, _beside(config, run), given)) for run in runs]


def _beside(config: Path, table: dict[str, Any]) -> dict[str, Any]:
    """The table's options, with its plugins and its dataset found from the config's folder."""
    options = {name.lower().replace("-", "_"): value for name, value in table.items()}
    if isinstance(plugins := _listed(options.get("plugin")), list):
        options["plugin"] = [config.parent / Path(str(path)).expanduser() for path in plugins]
    if isinstance(dataset := options.get("dataset"), str) and (config.parent / dataset).exists():
        options["dataset"] = config.parent.resolve() / dataset
    if isinstance(image := options.get("target_image"), str):
        options["target_image"] = config.parent.resolve() / Path(image).expanduser()
    return options


def _merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    merged = {name: value for layer in layers for name, value in layer.items()}
    merged["set"] = {
        key: values for layer in layers for key, values in parse_sweeps(layer.get("set", {})).items()
    }
    return merged
