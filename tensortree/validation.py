"""Range annotations for numeric arguments, which validate both Python calls and configs."""

import functools
import importlib
import inspect
import math
import numbers
import os
import reprlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeAliasType, TypeVar, get_args, get_origin

from tensortree.errors import TensortreeError, format_suggestion, prefix_errors


@dataclass(frozen=True)
class Bound:
    """A range constraint: `predicate` tests a number, and `description` states the range in errors."""

    description: str
    predicate: Callable[[Any], bool]

    def validate_value(self, value: object, allow_sequence: bool = True) -> None:
        """Raise `TensortreeError` if `value`, or an item of a sequence, is outside the range."""
        is_collection = isinstance(value, list | tuple | dict) or bool(getattr(value, "shape", ()))
        if (is_collection and not allow_sequence) or str(getattr(value, "dtype", "")).startswith("key"):
            raise TensortreeError(f"expected {self.description}, found {reprlib.repr(value)}")
        if isinstance(value, list | tuple):
            for item in value:
                self.validate_value(item)
        # None, schedules and traced numbers have no value to check.
        elif isinstance(value, str) or (isinstance(value, numbers.Real) and not self.predicate(value)):
            raise TensortreeError(f"expected {self.description}, found {value!r}")


def _make_integer_predicate(low: int, high: float = math.inf) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, numbers.Integral) and low <= int(value) < high


# These are not `type` statements, because experiment/schema.py does not unwrap aliases.
PositiveInt = Annotated[int, Bound("an integer of at least 1", _make_integer_predicate(1))]
NonNegativeInt = Annotated[int, Bound("an integer of at least 0", _make_integer_predicate(0))]
Seed = Annotated[int, Bound("an integer from 0 to 2**32 - 1", _make_integer_predicate(0, 2**32))]
PositiveFloat = Annotated[float, Bound("a number above 0", lambda value: 0 < value < math.inf)]
NonNegativeFloat = Annotated[float, Bound("a number of at least 0", lambda value: 0 <= value < math.inf)]
OpenUnitInterval = Annotated[float, Bound("a number above 0 and below 1", lambda value: 0 < value < 1)]
Fraction = Annotated[float, Bound("a number of at least 0 and below 1", lambda value: 0 <= value < 1)]


def get_bounds(annotation: object) -> list[Bound]:
    """Return the bounds at any depth of `annotation`, such as `Sequence[PositiveInt] | None`."""
    return [node for node in _walk_annotation(annotation) if isinstance(node, Bound)]


def unwrap_alias(annotation: object) -> object:
    """Return the value of a `type` alias with its type arguments substituted, or else `annotation` itself."""
    alias = get_origin(annotation) or annotation
    if not isinstance(alias, TypeAliasType):
        return annotation
    value = alias.__value__
    arguments = dict(zip(alias.__type_params__, get_args(annotation), strict=False))
    if isinstance(value, TypeVar):
        value = arguments.get(value, value)
    elif arguments and get_origin(value) and value.__parameters__:
        value = value[tuple(arguments.get(parameter, parameter) for parameter in value.__parameters__)]
    return unwrap_alias(value)


def _walk_annotation(annotation: object, ancestors: tuple[object, ...] = ()) -> Iterator[object]:
    """Yield `annotation` and its type arguments at any depth, with aliases unwrapped."""
    if annotation in ancestors:  # a recursive alias
        return
    yield (value := unwrap_alias(annotation))
    for argument in get_args(value):
        yield from _walk_annotation(argument, (*ancestors, annotation))


def get_signature(function: Callable[..., object]) -> inspect.Signature:
    """Return the signature of `function`, whose annotations can use names that only type checkers import."""
    try:
        return inspect.signature(function)
    except NameError:  # Only the Python versions that have annotationlib evaluate annotations here.
        options = {"annotation_format": importlib.import_module("annotationlib").Format.FORWARDREF}
        return inspect.signature(function, **options)


def validate_arguments[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate `function` to raise `TensortreeError` for arguments outside their annotated bounds."""
    signature = inspect.signature(function)
    annotations = {
        name: unwrap_alias(parameter.annotation) for name, parameter in signature.parameters.items()
    }
    bounds = {name: get_bounds(annotation) for name, annotation in annotations.items()}
    sequence_parameters = {name for name, annotation in annotations.items() if _accepts_sequence(annotation)}
    path_parameters = {
        name for name, annotation in annotations.items() if annotation in (Path, str | os.PathLike[str])
    }

    @functools.wraps(function)
    def call_validated(*args: P.args, **kwargs: P.kwargs) -> T:
        # A subclass may inherit its constructor.
        callable_name = type(args[0]).__name__ if function.__name__ == "__init__" else function.__qualname__
        try:
            arguments = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            suggestions = "".join(
                f" {format_suggestion(name, annotations)}" for name in kwargs if name not in annotations
            )
            usage = _format_signature(callable_name, signature)
            raise TypeError(f"{usage}: {error}.{suggestions.partition(' Choose')[0]}") from None
        for name, value in arguments.items():
            if name in path_parameters and not isinstance(value, str | os.PathLike):
                usage = _format_signature(callable_name, signature)
                raise TensortreeError(f"{usage}: expected a path, found a {type(value).__name__} for {name}")
            for bound in bounds[name]:
                with prefix_errors(f"{callable_name}: {name}"):
                    bound.validate_value(value, name in sequence_parameters)
        return function(*args, **kwargs)

    return call_validated


def _accepts_sequence(annotation: object) -> bool:
    return any(get_origin(node) in (Sequence, tuple) for node in _walk_annotation(annotation))


def _format_signature(callable_name: str, signature: inspect.Signature) -> str:
    """Return the signature without annotations or defaults: `Dense(features, activation, *, bias)`."""
    parameters = [
        parameter.replace(annotation=parameter.empty, default=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    return f"{callable_name}{inspect.Signature(parameters)}"
