"""Parsing of dates and timestamps, in seconds since 1970."""

import datetime
import re
from collections.abc import Callable
from typing import Literal

import numpy as np

from tensortree.data.tables.raw_table import RawColumn
from tensortree.data.tables.sql import build_trim_sql

DateOrder = Literal["day_first", "month_first", "year_first"]

LEGACY_LAST_YEAR = 2049  # for stored preprocessing without column formats
_DATE_CANDIDATE_PATTERN = re.compile(r"\w[-/.]\w+[-/.]\d|\d:\d\d|[- ]\d\d|\d{4}[-/]")
_MONTH_NAME_FORMATS = ["%d %b {}", "%d %B {}", "%b %d {}", "%B %d {}"]
_DATE_SUBSTITUTIONS = [
    (r"^(MON|TUE|WED|THU|FRI|SAT|SUN)\w*,? |(\d)(ST|ND|RD|TH)\b|(SEP)T\b", r"\2\4"),
    (r"(\d)([AP]M)$", r"\1 \2"),
    ("[-/., ]+", " "),
]
_TIME_FORMATS = [" %H:%M", " %H:%M:%S", " %H:%M:%S %f", " %I:%M %p", " %I:%M:%S %p"]
# The groups are the local time, and the sign, hours and minutes of its offset.
_OFFSET_PATTERN = (
    r"(?i)^(.*\d[ T]\d?\d:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AP]M)?)"
    r" ?(?:Z|UTC|GMT|(?:UTC|GMT)?([-+])(\d\d?):?(\d\d)?)$"
)
_PAST_NAME_PATTERN = re.compile(r"(?i)birth|born|dob\b")
_FUTURE_NAME_PATTERN = re.compile(r"(?i)expir|matur|renew|until|deadline|(?<![a-z])(due|end)(?![a-z])")
_MAX_YEAR_GAP, _MAX_FUTURE_YEARS = 5, 40


def match_sampled_dates(column: RawColumn, order: str) -> set[str]:
    """Return the sampled texts that parse as dates in `order`."""
    if not (texts := list(filter(_DATE_CANDIDATE_PATTERN.search, column.sample_counts))):
        return set()
    source = _build_offset_source_sql("unnest(?) AS candidates(text)")
    query = f"SELECT original FROM {source} WHERE {build_date_sql(order)} IS NOT NULL"
    return {row[0] for row in column.table.database.execute(query, [texts]).fetchall()}


def parse_dates(column: RawColumn, order: str, last_year: int, apply_offsets: bool) -> np.ndarray:
    """Parse the table `texts` that `column.factorize_texts` created, with inf for an invalid text."""
    source, value = "texts", build_date_sql(order, last_year)
    if apply_offsets:
        source, value = _build_offset_source_sql("texts"), f"{value} - utc_offset"
    is_missing = column.table.build_is_missing_sql(build_trim_sql("text"))
    query = f"SELECT coalesce(CASE WHEN {is_missing} THEN 'nan'::DOUBLE ELSE {value} END, 'inf') AS value"
    return np.asarray(column.table.database.execute(f"{query} FROM {source}").fetchnumpy()["value"])


def is_birth_date(column: RawColumn) -> bool:
    return bool(_PAST_NAME_PATTERN.search(column.name))


def get_end_of_today() -> int:
    """Return the last second of the current date, in seconds since 1970."""
    return ((datetime.date.today() - datetime.date(1970, 1, 1)).days + 1) * 86_400 - 1


def move_to_past(values: np.ndarray, parse: Callable[[int], np.ndarray], latest_time: int) -> np.ndarray:
    """Return `values` with each two-digit year after `latest_time` moved to the previous century."""
    if not (is_future := np.isfinite(values) & (values > latest_time)).any():
        return values
    return np.where(is_future, parse(int(_list_years(np.array([latest_time]))[0]) - 1), values)


def infer_century(column: RawColumn, parse: Callable[[int], np.ndarray]) -> tuple[np.ndarray, int]:
    """Return the dates, and the last year that two digits denote. `parse` takes such a year.

    Two-digit years are in the past, unless the column's name or its most recent dates indicate the future.
    """
    current_year = datetime.date.today().year
    values = parse(current_year)
    if is_past := is_birth_date(column):
        values = move_to_past(values, parse, get_end_of_today())
    if not len(years := _list_years(values)):
        return values, current_year
    has_short_years = not all(re.search("[0-9]{4}", text) for text in column.sample_counts)
    if has_short_years and not is_past and years[0] <= current_year + _MAX_FUTURE_YEARS - 100:
        last_year = current_year + _MAX_FUTURE_YEARS
        if not _FUTURE_NAME_PATTERN.search(column.name):
            # Extend the recent dates into the future until there is a gap.
            shifted_years = _list_years(parse(current_year + _MAX_FUTURE_YEARS + _MAX_YEAR_GAP))
            recent_years = shifted_years[shifted_years > current_year - _MAX_YEAR_GAP]
            gap_indices = np.flatnonzero(np.diff(recent_years, append=10**6) > _MAX_YEAR_GAP)
            is_continuous = len(recent_years) and recent_years[0] <= current_year + 1
            end_year = int(recent_years[gap_indices[0]]) if is_continuous else current_year
            last_year = max(end_year, current_year) if end_year <= last_year else current_year
        values = parse(last_year)
        years = _list_years(values)
    # Center the century on the training dates, so that later and earlier dates keep their order.
    first_year, last_year = int(years[0]), int(years[-1])
    if last_year - first_year > 99:
        return values, current_year if is_past else min(last_year, current_year + _MAX_FUTURE_YEARS)
    centered_year = (first_year + last_year + 99) // 2
    return values, min(
        centered_year, max(current_year, last_year, first_year + 50)
    ) if is_past else centered_year


def _list_years(seconds: np.ndarray) -> np.ndarray:
    days = np.unique((seconds[np.isfinite(seconds)] // 86_400).astype(int)).astype("datetime64[D]")
    return np.asarray(np.unique(days.astype("datetime64[Y]").astype(int)) + 1970)


def _build_offset_source_sql(source: str) -> str:
    """Return a subquery that splits each `original` text into the local time `text` and its `utc_offset`."""
    names = ["local", "sign", "hours", "minutes"]
    parts = f"regexp_extract({build_trim_sql('text')}, '{_OFFSET_PATTERN}', {names})"
    minutes = "60 * try_cast(part.hours AS INTEGER) + coalesce(try_cast(part.minutes AS INTEGER), 0)"
    return (
        "(SELECT original, coalesce(nullif(part.local, ''), original) AS text, "
        f"coalesce(if(part.sign = '-', -60, 60) * ({minutes}), 0) AS utc_offset "
        f"FROM (SELECT text AS original, "
        f"if(regexp_matches(text, ':.*[-+ZzUuGg]'), {parts}, NULL) AS part FROM {source}))"
    )


def build_date_sql(order: str, last_year: int = LEGACY_LAST_YEAR) -> str:
    """Return SQL that parses the column `text` to epoch seconds or NULL.

    A two-digit year is in the century that ends with `last_year`. A bare time is dated 1900-01-01.
    """
    normalized = text = f"upper({build_trim_sql('text')})"
    for pattern, replacement in _DATE_SUBSTITUTIONS:
        normalized = f"regexp_replace({normalized}, '{pattern}', '{replacement}', 'g')"

    def build_strptime_sql(date_formats: list[str], *other_formats: str) -> str:
        formats = [date + time for time in ["", *_TIME_FORMATS] for date in date_formats]
        return f"try_strptime({normalized}, {[*formats, *other_formats]!r})"

    iso_date = f"if(regexp_matches({text}, '^[0-9]{{4}}-'), try_cast({text} AS TIMESTAMP), NULL)"
    templates = ["%d %m {}" if order == "day_first" else "%m %d {}", *_MONTH_NAME_FORMATS]
    if order == "year_first":  # a leading two-digit year is only used with dashes
        short_year = (
            f"if(regexp_matches({text}, '^[0-9]{{2}}-[0-9]'), {build_strptime_sql(['%y %m %d'])}, NULL)"
        )
        long_year = "NULL"
    else:
        short_year = build_strptime_sql([template.format("%y") for template in templates])
        partial_formats = ["%Y %m", "%m %Y", "%b %Y", "%B %Y", *map(str.strip, _TIME_FORMATS)]
        long_year = build_strptime_sql(
            [*(template.format("%Y") for template in templates), "%Y %m %d"], *partial_formats
        )
    shift = f"to_years((floor(({last_year} - year(t)) / 100) * 100)::INTEGER)"
    short_year = f"list_transform([{short_year}], lambda t: t + {shift})[1]"
    # Reject years before about 1019, because %Y also accepts the 13 of 13/02/03.
    return f"nullif(greatest(epoch(coalesce({iso_date}, {short_year}, {long_year})), -3e10), -3e10)"
