"""The syntax of numbers with digit grouping, a sign, a currency, a multiplier or a unit."""

import functools
import re
from typing import NamedTuple

_CURRENCY_CODES = (
    "usd|eur|gbp|jpy|cny|rmb|inr|chf|cad|aud|nzd|hkd|sgd|sek|nok|dkk|isk|pln|czk|huf|ron|rub|uah|try|brl|mxn|"
    "ars|clp|cop|zar|ngn|kes|egp|aed|sar|ils|krw|twd|thb|idr|myr|php|vnd|pkr|bdt|btc"
)
# The patterns in this module are valid in `re` and in DuckDB.
CURRENCY_PATTERN = (
    rf"(?i:[a-z]{{0,3}}[$¥]|[€£₹₩₽₺₪₫₱₦₴฿¢]|{_CURRENCY_CODES}|(?:rs|rp|kr|s?fr)\.?|rm|zł|kč|元|円)"
)
# A dot after a letter ends an abbreviation, as in Rs.500.
PARTS_PATTERN = (
    r"^([^0-9]*[A-Za-z]\.|[^0-9]*?)"
    "([.,]?[0-9](?:[0-9., \u00a0\u202f'’]*[0-9])?(?:[.,][-–—]{1,2}|[.,])?(?:[eE][-+]?[0-9]+)?)(.*)$"
)
MULTIPLIER_UNIT = "K, M or B"
_MULTIPLIERS = {"k": 1e3, "K": 1e3, "M": 1e6, "mn": 1e6, "B": 1e9, "bn": 1e9}
_CURRENCY_MULTIPLIERS = {"k": 1e3, "m": 1e6, "mm": 1e6, "mn": 1e6, "b": 1e9, "bn": 1e9, "t": 1e12}
_CURRENCY_ALIASES = {"USD": "$", "US$": "$", "EUR": "€", "GBP": "£", "INR": "₹", "RS": "₹", "BRL": "R$"}
_PREFIX_PATTERN = re.compile(rf"([-+−]?)({CURRENCY_PATTERN})?([-+−]?)")
_CURRENCY_SUFFIX_PATTERN = re.compile(rf"(?i:({'|'.join(_CURRENCY_MULTIPLIERS)}))??({CURRENCY_PATTERN})?")
# Other single letters and ordinal suffixes indicate codes, such as seat 12C.
_UNIT_PATTERN = re.compile(
    r"(?i:%|° ?[cf]?|[gmlshvwkbx×″\"]|\w+/100 ?[a-z]+|(\w+/)?([kcdm]?m|ft|in|yd|mi|s)\^?[23]"
    r"|(?!(st|nd|rd|th)$)(/ ?)?[^\W\d_][^\s\d]{1,11}( [^\s\d]{1,8}){0,2})"
)
_LABEL_PATTERN = re.compile(r"(?i)(?!.*(id|no\.?|nr|ref|code|number)[:=])[^\W\d_]{2,20}[:=]")
_RATE_PATTERN = re.compile(r"(?i)(.*?) ?(?:/ ?|\b(?:per|an?) )([^\W\d_][^\d/]{0,11}[23]?)")


class Affixes(NamedTuple):
    """The meaning of the text around a number's digits."""

    factor: float
    unit: str


def build_digits_pattern(decimal: str) -> str:
    """Return a regex for an unsigned number with the decimal mark `decimal` and optional grouping."""
    group = f"[{',' if decimal == '.' else '.'} \u00a0\u202f'’]"
    integer = rf"([0-9]+|[1-9][0-9]{{0,2}}({group}[0-9]{{2}})*({group}[0-9]{{3}})+)"
    return rf"({integer}(\{decimal}([-–—]{{1,2}}|[0-9]*))?|\{decimal}[0-9]+)([eE][-+]?[0-9]+)?"


@functools.lru_cache(1024)
def parse_affixes(prefix: str, suffix: str) -> Affixes | None:
    """Return the meaning of the texts before and after a number's digits, or None if they are invalid."""
    prefix, suffix = "".join(prefix.split()), " ".join(suffix.replace("²", "2").replace("³", "3").split())
    if (label := _LABEL_PATTERN.match(prefix)) and (amount := parse_affixes(prefix[label.end() :], suffix)):
        return Affixes(amount.factor, label[0].lower() + amount.unit)
    rate = _RATE_PATTERN.fullmatch(suffix)
    if rate and (amount := parse_affixes(prefix, rate[1])) and is_currency_or_percent(amount.unit):
        return Affixes(amount.factor, f"{amount.unit}/{rate[2].lower()}")
    if prefix.count("(") == suffix.count(")") == 1:
        prefix, suffix = "-" + prefix.replace("(", ""), suffix.replace(")", "").strip()
    elif suffix.endswith("-"):
        prefix, suffix = "-" + prefix, suffix[:-1].strip()
    if not (match := _PREFIX_PATTERN.fullmatch(prefix)) or (match[1] and match[3]):
        return None
    sign = -1 if (match[1] or match[3]) in ("-", "−") else 1
    suffix_match = _CURRENCY_SUFFIX_PATTERN.fullmatch(suffix.replace(" ", ""))
    if suffix_match and (currency := suffix_match[2] or match[2]):
        currency = currency.upper().rstrip(".")
        multiplier = _CURRENCY_MULTIPLIERS.get((suffix_match[1] or "").lower(), 1)
        return Affixes(sign * multiplier, _CURRENCY_ALIASES.get(currency, currency))
    if suffix in _MULTIPLIERS:
        return Affixes(sign * _MULTIPLIERS[suffix], MULTIPLIER_UNIT)
    if suffix and not _UNIT_PATTERN.fullmatch(suffix):
        return None
    # A word is compared in the singular. A symbol keeps its case, which distinguishes mW from MW.
    is_word = len(suffix) > 3 or suffix.lower() in ("kg", "km", "cm", "lb", "lbs", "oz")
    return Affixes(sign, (match[2] or "") + (suffix.lower().removesuffix("s") if is_word else suffix))


def is_currency_or_percent(unit: str) -> bool:
    return unit == "%" or bool(re.fullmatch(CURRENCY_PATTERN, unit))
