"""The options for loss, budgets and threads, checked."""

import math
import pkgutil
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np

from ..arrays import State
from ..checks import real_number, refuse_unknown, whole_number
from ..codecs.aqm.config import DECODERS, MAX_LEVELS, MAX_PATCH, Config, Criterion, Distortion, mean_squared_error
from ..kernels.threads import MAX_THREADS
from ..storage import files
from ..storage.schema import Schema
from .eviction import POLICIES

Limit = float | Mapping[str, float]

_SIZE = re.compile(r"(\d{1,3}(?:,\d{3})+|[\d_]*\.?\d+(?:e\+?\d+)?)\s*(?:([kmgt])(i?))?(?:b|bytes?)?")
_CONFIG_RANGES = {"levels": (0, MAX_LEVELS), "codebooks": (1, 8), "words": (2, 4096), "patch": (1, 16)}
LIMIT_NAMES = "max_error", "max_mse", "max_distortion"
FIXED_OPTIONS = frozenset([*LIMIT_NAMES, "distortion", "max_bytes", "eviction", "threads"])
_named_functions: set[str] = set()  # The distortion functions that this process's own code has named.


def parse_size(size: float | str) -> int:
    """Bytes, from a number or from text such as ``64MB``, ``1.5 GiB`` or ``500k``. 1 MB is 1,000,000 bytes."""
    if isinstance(size, str):
        match = _SIZE.fullmatch(size.strip().lower())
        if match is None:
            raise ValueError(f"max_bytes must be a number or a size such as '64MB' or '1.5 GiB', not {size!r}.")
        number, prefix, binary = match.groups()
        if number.count(",") == 1 and (prefix or number.startswith("0")):
            raise ValueError(
                f"max_bytes={size!r} is ambiguous: its comma may part thousands or decimals. "
                "Leave it out, or write a point for decimals."
            )
        size = float(re.sub("[,_]", "", number)) * (1024 if binary else 1000) ** " kmgt".index(prefix or " ")
    return round(real_number("max_bytes", size, 0, 1 << 50))


@dataclass(frozen=True)
class Settings:
    """``docs/lossy.md`` and ``docs/budgets.md`` explain each. With the defaults, nothing is lost."""

    max_error: Limit = 0
    max_mse: Limit = 0
    distortion: str | None = None
    max_distortion: Limit = 0
    aqm: Config = Config()  # noqa: RUF009 (it is frozen)
    max_bytes: int | None = None
    eviction: str = "fifo"
    seed: int = 0
    threads: int | None = None

    @classmethod
    def parse(cls, options: Mapping[str, Any], others: list[str]) -> Settings:
        """:param others: the caller's own options, to suggest in place of a mistyped one."""
        refuse_unknown(options, [*others, *(field.name for field in fields(cls))])
        given = {name: value for name, value in options.items() if value is not None}
        limits = {name: _limit(name, given.get(name, 0)) for name in LIMIT_NAMES}
        if sum(map(bool, limits.values())) > 1:
            raise ValueError("Give only one of max_error, max_mse and max_distortion.")
        distortion = given.get("distortion")
        if bool(limits["max_distortion"]) != (distortion is not None):
            raise ValueError("distortion and a max_distortion above 0 go together.")
        if distortion is not None:
            _import(distortion)
            _named_functions.add(distortion)
        config = _config(given.get("aqm", {}))
        # Files from before the model's size followed the budget name the size that was then the default.
        if config not in (Config(), Config(codebooks=1, words=256)) and not any(limits.values()):
            raise ValueError("The aqm option has no effect without max_error, max_mse or max_distortion.")
        if config.drift and limits["max_error"]:
            raise ValueError("A drifting decoder cannot keep to max_error. Use it with max_mse or max_distortion.")
        eviction = str(given.get("eviction", "fifo")).strip().lower()
        if eviction not in POLICIES:
            raise ValueError(f"eviction must be one of {', '.join(POLICIES)}, not {given['eviction']!r}.")
        max_bytes = parse_size(given["max_bytes"]) if "max_bytes" in given else None
        seed = whole_number("seed", given.get("seed", 0), least=0)
        threads = whole_number("threads", given["threads"], most=MAX_THREADS) if "threads" in given else None
        return cls(
            distortion=distortion,
            aqm=config,
            max_bytes=max_bytes,
            eviction=eviction,
            seed=seed,
            threads=threads,
            **limits,
        )

    def state(self) -> State:
        return asdict(self)

    @staticmethod
    def check_saved(options: State, named: str | None) -> None:
        """Refuse saved options that name a function which the caller has not."""
        wanted = options.get("distortion")
        if wanted is not None and wanted != named and wanted not in _named_functions:
            raise files.RefusedError(
                f"This file uses the distortion function {wanted!r}, which is not imported on a file's word. If you "
                "trust it, pass it as distortion= to load(), or first build a model or a buffer with that option."
            )

    def refuse_change(self, name: str, value: Any) -> None:
        """Raise if an attribute that has an option's name is given another value than the option has."""
        if value != getattr(self, name) and not (name == "max_bytes" and value and parse_size(value) == self.max_bytes):
            raise AttributeError(f"{name} cannot be changed later. Give it when the buffer is built.")

    @property
    def allows_loss(self) -> bool:
        return bool(self.max_error or self.max_mse or self.max_distortion)

    @property
    def keeps_a_window(self) -> bool:
        """Whether what is kept is always the last so many steps."""
        return self.max_bytes is None and self.eviction == "fifo"

    def criteria(self, schema: Schema) -> list[Criterion | None]:
        """For each coded field, when its frames are good enough; None if they stay exact."""
        limit, fields = self.max_error or self.max_mse or self.max_distortion, schema.fields
        images = [name for name in schema.coded if fields[name].is_image and fields[name].span != 0]
        if isinstance(limit, Mapping):
            limits = dict(limit)
        else:
            # Beside pixels, other arrays of an image's shape are likely latents or masks, unless they are declared.
            certain = [name for name in images if fields[name].span or fields[name].dtype == np.uint8]
            limits = dict.fromkeys(certain or images, limit)
        for name, value in limits.items():
            if name not in images:
                raise ValueError(f"A limit is given for {name}, but the images are: {', '.join(images) or 'none'}.")
            span = fields[name].span or (255 if fields[name].dtype == np.uint8 else math.inf)
            if self.max_error and span <= value:
                raise ValueError(
                    f"max_error={value:g} would erase {name}, whose values span only {span:g}. "
                    "Give it in their units; a dict gives each image its own."
                )
        for name, sources in schema.sources.items():
            if any(limits.get(source, 0) > limits.get(name, 0) for source in sources):
                raise ValueError(f"{name!r} repeats {list(sources)}, so they cannot be kept with more loss than it.")
        return [
            self._criterion(limits[name], fields[name].dtype) if limits.get(name) else None for name in schema.coded
        ]

    def _criterion(self, limit: float, dtype: np.dtype[Any]) -> Criterion:
        if self.distortion:
            return Criterion(limit, _import(self.distortion))
        if self.max_mse:  # The paper scales pixels to [-1, 1].
            return Criterion(limit * 127.5**2 if dtype == np.uint8 else limit, mean_squared_error)
        return Criterion(limit)


def _limit(name: str, value: Any) -> Limit:
    if isinstance(value, Mapping):
        limits = {key: real_number(f"{name}[{key!r}]", each, 0, 1e30) for key, each in value.items()}
        return limits if any(limits.values()) else 0
    return real_number(name, value, 0, 1e30)


def _config(options: Any) -> Config:
    if not isinstance(options, Mapping):
        raise TypeError(f"aqm must be a dict, such as dict(levels=1), not {options!r}.")
    refuse_unknown(options, [field.name for field in fields(Config)], "aqm option")
    values: dict[str, Any] = {}
    for name, value in options.items():
        if value is None and getattr(Config, name) is None:
            continue
        if name == "decoder":
            values[name] = str(value).strip().lower()
            if values[name] not in DECODERS:
                raise ValueError(f"aqm['decoder'] must be one of {', '.join(DECODERS)}, not {value!r}.")
        elif name in _CONFIG_RANGES:
            values[name] = whole_number(f"aqm[{name!r}]", value, *_CONFIG_RANGES[name])
        elif value in (True, False):
            values[name] = bool(value)
        else:
            raise ValueError(f"aqm[{name!r}] must be True or False, not {value!r}.")
    config = Config(**values)
    if math.ldexp(config.patch, config.levels - 1) > MAX_PATCH:
        raise ValueError(
            f"aqm's patch doubles at each level and may reach {MAX_PATCH} at most. Use fewer levels or a smaller patch."
        )
    if config.levels == 0 and config.drift:
        raise ValueError("With levels=0 there is no decoder that could drift.")
    return config


def _import(path: Any) -> Distortion:
    if not isinstance(path, str):
        raise TypeError(f"distortion must be an import path such as 'my_package.metrics:worst_pixel', not {path!r}.")
    try:
        function = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise files.RefusedError(f"Cannot import the distortion function {path!r}: {error}.") from error
    if not callable(function):
        raise TypeError(f"distortion={path!r} names a {type(function).__name__}, not a function.")
    return function
