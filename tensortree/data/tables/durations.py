"""Parsing of durations and times of day, in seconds."""

import math
import re
from collections.abc import Iterable

_UNIT_SECONDS = {"w": 604_800, "d": 86_400, "h": 3600, "m": 60, "s": 1}
_CLOCK_PATTERN = re.compile(
    r"(?:(?P<days>-?[0-9]+) days?,? )?(?P<sign>[-+−]?)(?P<first>[0-9]+):(?P<second>[0-5][0-9])"
    r"(?::(?P<third>[0-5][0-9]))?(?P<fraction>[.,][0-9]+)?(?: ?(?P<meridiem>[ap])\.?m\.?)?"
)
_CLOCK_NAME_PATTERN = re.compile(
    r"(?i)start|begin|arriv|depart|clock|opening|closing|pickup|check.?(in|out)|(?<![a-z])(end|at|hour)(?![a-z])"
)
_TERM = (
    r"([0-9]+(?:\.[0-9]+)?) ?(w(?:eeks?)?|d(?:ays?)?|h(?:ours?|rs?)?|m(?:inutes?|ins?)?|s(?:econds?|ecs?)?)"
)
# A lone "12m" may be meters or millions, and ISO 8601's "P1M" is a month.
_TERMS_PATTERN = re.compile(rf"(?![0-9. ]+m$)(?:p(?![^t]*m)t?)?(?:{_TERM}(?:,? |t)?)+")


def is_clock_time(text: str) -> bool:
    return bool(_CLOCK_PATTERN.fullmatch(text))


def parse_duration(text: str, leading_unit: int) -> float:
    """Return the seconds of a normalized text, or inf. `leading_unit` is the seconds of the 3 in 3:10."""
    if match := _CLOCK_PATTERN.fullmatch(text):
        first, second = float(match["first"]), int(match["second"])
        fraction = float((match["fraction"] or "0").replace(",", "."))
        if match["meridiem"]:
            first = first % 12 + 12 * (match["meridiem"] == "p") if first <= 12 else math.inf
        if match["third"] or match["meridiem"] or match["days"]:
            seconds = 3600 * first + 60 * second + int(match["third"] or 0) + fraction
        else:
            seconds = leading_unit * (first + (second + fraction) / 60)
        return 86_400 * float(match["days"] or 0) + (-seconds if match["sign"] in ("-", "−") else seconds)
    if _TERMS_PATTERN.fullmatch(text):
        return sum(float(count) * _UNIT_SECONDS[unit[0]] for count, unit in re.findall(_TERM, text))
    return 0.0 if text == "0" else math.inf


def is_ambiguous_time(text: str) -> bool:
    """Return whether `text` may be either hours and minutes or minutes and seconds."""
    match = _CLOCK_PATTERN.fullmatch(text)
    if not match or any(match.group("third", "meridiem", "days", "fraction")):
        return False
    return float(match["first"]) <= 24


def infer_leading_unit(texts: Iterable[str], column_name: str) -> int:
    """Return 3600 if a text such as 3:10 is hours and minutes among `texts`, or 60 if minutes and seconds."""
    matches = [match for match in map(_CLOCK_PATTERN.fullmatch, texts) if match]
    if any(not match["third"] and (match["fraction"] or float(match["first"]) > 24) for match in matches):
        return 60
    # Hours appear only where a duration in minutes overflows, so they are few. Times of day cover the day.
    hours = [float(match["first"]) for match in matches if match["third"]]
    leading_fields = [match["first"] for match in matches if not match["third"]]
    if _CLOCK_NAME_PATTERN.search(column_name) and all(len(field) == 2 for field in leading_fields):
        return 3600
    if hours and max(hours) >= max([2, *(float(field) - 1 for field in leading_fields)]) and leading_fields:
        return 3600  # Both spellings have the same range of leading fields.
    hours = hours or [float(match["first"]) / 2 for match in matches]
    return 3600 if any(match["meridiem"] for match in matches) or max(hours, default=0) >= 6 else 60
