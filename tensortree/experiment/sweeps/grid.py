"""Trial generation: the Cartesian product of a sweep's value lists, for each draw from its distributions."""

import itertools
import math
import zlib
from collections.abc import Mapping, Sequence

import numpy as np

from tensortree.errors import TensortreeError
from tensortree.experiment.config.document import Document, Overrides

MAX_TRIALS = 10_000
_DISTRIBUTIONS = ("uniform", "log_uniform", "integer")


def add_sweep_values(document: Document, values: Overrides) -> Document:
    """Return a copy of `document` with `["key=a,b"]` or `{"key": [a, b]}` added to its section `sweep`."""
    if not isinstance(section := document.values.get("sweep") or {}, dict):
        with document.locate_errors(("sweep",)):
            raise TensortreeError(
                f"expected a mapping such as {{optimizer.learning_rate: [0.01, 0.001]}}, found {section!r}"
            )
    if not isinstance(values, Mapping):
        values = _parse_arguments([values] if isinstance(values, str) else values)
    entries = {
        key: list(choices) if isinstance(choices, range) else choices for key, choices in values.items()
    }
    return document.replace_entries("sweep", entries)


def generate_trials(document: Document) -> tuple[list[str], list[Document]]:
    """Return the keys that vary between trials, and the document of each trial."""
    section = dict(document.values["sweep"])
    section.pop("by", None)
    draw_count = _unwrap_singleton(section.pop("draws", None))
    value_lists: dict[str, Sequence[object]] = {}
    samples: dict[str, Sequence[float]] = {}
    for key, choices in section.items():
        with document.locate_errors(("sweep", key)):
            value = _unwrap_singleton(choices)
            if isinstance(value, dict) and len(value) == 1 and next(iter(value)) in _DISTRIBUTIONS:
                ((distribution, bounds),) = value.items()
                samples[key] = _sample_distribution(key, distribution, bounds, draw_count)
            elif isinstance(choices, dict):
                raise TensortreeError(
                    f"expected a list under a dotted key, or a distribution: {', '.join(_DISTRIBUTIONS)}"
                )
            elif choices == []:
                raise TensortreeError("the list of values is empty")
            else:
                value_lists[key] = choices if isinstance(choices, list) else [choices]
    draws = list(zip(*samples.values(), strict=True)) or [()]
    trial_count = math.prod(map(len, value_lists.values())) * len(draws)
    if not (value_lists or samples) or trial_count > MAX_TRIALS or (draw_count and not samples):
        raise TensortreeError(
            f"a sweep needs lists such as seed=0,1,2, or distributions with draws, for 1 to {MAX_TRIALS:,} "
            f"trials; found {len(value_lists)} lists and {len(samples)} distributions, for {trial_count:,}"
        )
    trial_overrides = [
        dict(zip([*samples, *value_lists], [*draw, *combination], strict=True))
        for draw in draws
        for combination in itertools.product(*value_lists.values())
    ]
    swept_keys = [*samples, *(key for key, choices in value_lists.items() if len(choices) > 1)]
    return swept_keys, [document.replace_section("sweep", overrides) for overrides in trial_overrides]


def get_ranking_metric(document: Document) -> str | None:
    """Return the value of `sweep.by`, or None if it is unset."""
    metric = _unwrap_singleton(document.values["sweep"].get("by"))
    return None if metric is None else str(metric)


def _parse_arguments(arguments: Sequence[str]) -> dict[str, object]:
    values = {}
    for argument in arguments:
        key, separator, text = argument.partition("=")
        if not separator:
            raise TensortreeError(f"expected values such as seed=0,1,2, found {argument!r}")
        if key in values:
            raise TensortreeError(f"duplicate key {key!r}; list its values once, separated by commas")
        values[key] = Document({}, [f"values=[{text}]"]).values["values"]
    return values


def _unwrap_singleton(value: object) -> object:
    """Return the item of a one-item list, because every command-line value is parsed as a list."""
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _sample_distribution(key: str, distribution: str, bounds: object, draw_count: object) -> Sequence[float]:
    """Draw values with `key` as the seed, so that a larger `draw_count` only appends values."""
    if type(draw_count) is not int or not 0 < draw_count <= MAX_TRIALS:
        raise TensortreeError(
            f"a distribution needs draws, an integer from 1 to {MAX_TRIALS:,}; found {draw_count!r}"
        )
    allowed_types = (int,) if distribution == "integer" else (int, float)
    if not (
        isinstance(bounds, list)
        and len(bounds) == 2
        and all(type(bound) in allowed_types for bound in bounds)
        and (0 if distribution == "log_uniform" else -1e300) < bounds[0] < bounds[1] < 1e300
    ):
        raise TensortreeError(
            f"{distribution} takes [low, high] with low < high, and low > 0 for log_uniform; found {bounds!r}"
        )
    (low, high), quantiles = bounds, np.random.default_rng(zlib.crc32(key.encode())).random(draw_count)
    if distribution == "integer":
        return [low + int(quantile * (high + 1 - low)) for quantile in quantiles]
    is_log = distribution == "log_uniform"
    values = low * (high / low) ** quantiles if is_log else low + (high - low) * quantiles
    return [_round_sample(value, low, high) for value in values.tolist()]


def _round_sample(value: float, low: float, high: float) -> float:
    """Keep three significant digits of the distance to 0 or 1, so that a decay of 0.9993 stays below 1."""
    decimal_count = 2 - math.floor(math.log10(min(abs(value), abs(1 - value), high - low) or 1))
    return float(np.clip(round(value, decimal_count), low, high))
