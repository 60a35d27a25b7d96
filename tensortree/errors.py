"""Exception types for invalid input, and functions that format their messages."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

# Maps other libraries' names to tensortree's, where string similarity finds no match or a wrong one.
_SYNONYMS = {
    "adamw": "adam",
    "categorical_crossentropy": "cross_entropy",
    "linear": "Dense",
    "lr": "learning_rate",
    "relu": "Activation",
    "sgd": "const_step",
    "sparse_categorical_crossentropy": "cross_entropy",
}


class TensortreeError(ValueError):
    """Raised for invalid input. The message states the location, the cause and the fix."""


class DivergenceError(TensortreeError):
    """Raised when training diverges at `step` and cannot continue with the current settings."""

    def __init__(self, message: str, step: int = 0) -> None:
        super().__init__(message)
        self.step = step


def format_suggestion(name: object, options: Iterable[str]) -> str:
    """Return a message that suggests the option closest to `name`, and lists up to 16 `options`."""
    options = list(options)
    should_list_options = len(options) <= 16
    query = str(name).lower()
    query = _SYNONYMS[query] if _SYNONYMS.get(query) in options else query
    close_matches = difflib.get_close_matches(query, options, n=1, cutoff=0.5 if should_list_options else 0)
    sentences = [f"Did you mean {close_matches[0]!r}?"] if close_matches else []
    if should_list_options:
        sentences.append(f"Choose from: {', '.join(options)}." if options else "There are none.")
    return " ".join(sentences)


def lookup_option[T](option_kind: str, name: str, table: Mapping[str, T]) -> T:
    """Return `table[name]`, or raise a `TensortreeError` that suggests the closest key."""
    if name not in table:
        raise TensortreeError(f"unknown {option_kind} {name!r}. {format_suggestion(name, table)}")
    return table[name]


@contextmanager
def prefix_errors(location: object) -> Iterator[None]:
    """Prepend `location` to the message of any `TensortreeError` raised in the context."""
    try:
        yield
    except TensortreeError as error:
        error.args = (f"{location}: {error}",)
        raise
