"""Inspection of signatures, and conversion of config values to annotated types."""

import functools
import inspect
import json
import operator
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAliasType, TypeVar, get_args, get_origin

import jax
import pydantic

from tensortree.errors import TensortreeError
from tensortree.nn.layer import get_library_name
from tensortree.validation import get_bounds, get_signature, unwrap_alias

type Annotation = Any  # The typing module has no type for a runtime annotation object.
type Parameters = Mapping[str, inspect.Parameter]

_UNION_ORIGINS = (typing.Union, types.UnionType)


def get_parameters(function: Callable[..., object], *names: str) -> Parameters:
    """Return the parameters of `function` that are in `names`, or all of them if `names` is empty."""
    if isinstance(function, type) and get_library_name(function):  # Their metaclasses hide the signature.
        function = functools.partial(function.__init__, None)  # type: ignore[misc]
    try:
        parameters = inspect.signature(function, eval_str=True).parameters
    except (NameError, AttributeError, SyntaxError, TypeError, ValueError):
        # An annotation uses a name that is imported only under TYPE_CHECKING, or is not a type.
        try:
            parameters = get_signature(function).parameters
        except (TypeError, ValueError):
            raise TensortreeError(f"{function!r} has no signature; wrap it in a Python function") from None
    return {name: parameters[name] for name in names} if names else parameters


def expand_aliases(annotation: Annotation) -> Annotation:
    """Replace the `type` aliases at any depth of `annotation` with their values.

    A recursive reference, and an alias whose value cannot be evaluated at runtime, become `Any`.
    """

    def expand_node(
        node: Annotation, bindings: Mapping[object, Annotation], ancestors: tuple[object, ...]
    ) -> Annotation:
        if isinstance(node, TypeVar):
            return bindings.get(node, node)
        origin: Annotation = get_origin(node)
        if origin is Literal:
            return node
        arguments = tuple(expand_node(argument, bindings, ancestors) for argument in get_args(node))
        if isinstance(alias := origin or node, TypeAliasType):
            try:
                value = Any if alias in ancestors else unwrap_alias(alias)
            except NameError:
                return Any
            alias_bindings: dict[object, Annotation] = dict(
                zip(alias.__type_params__, arguments, strict=False)
            )
            return expand_node(value, alias_bindings, (*ancestors, alias))
        if arguments == get_args(node):
            return node
        generic: Annotation = typing.Union if origin in _UNION_ORIGINS else origin
        return generic[arguments]

    return expand_node(annotation, {}, ())


def convert_value(value: object, annotation: Annotation) -> Any:
    """Convert `value` to the alias-free `annotation`, and check the bounds that it declares."""
    adapter = _get_type_adapter(_get_serializable_type(annotation) or Any)
    # YAML parses `steps: 1e4` as a float, which must also be valid for an integer parameter.
    candidates = [value, int(value)] if isinstance(value, float) and value.is_integer() else [value]
    messages: list[str] = []
    for candidate in candidates:
        try:
            converted = adapter.validate_json(json.dumps(candidate))
        except pydantic.ValidationError as error:
            messages = [item["msg"].removeprefix("Input should be ") for item in error.errors()]
            continue
        for bound in get_bounds(annotation):
            bound.validate_value(converted)
        return converted
    expected = " or ".join(dict.fromkeys(messages)).replace("a valid ", "").replace("array", "list")
    hint = f". A list is written [{value}]" if "list" in expected and isinstance(value, str | int) else ""
    raise TensortreeError(f"expected {expected}, found {value!r}{hint}")


@functools.cache
def _get_type_adapter(annotation: Annotation) -> pydantic.TypeAdapter[object]:
    return pydantic.TypeAdapter(annotation, config=pydantic.ConfigDict(strict=True, allow_inf_nan=False))


def _get_serializable_type(annotation: Annotation) -> Annotation:
    """Return `annotation` without members that YAML cannot express, such as arrays; None if none remain."""
    origin: Annotation = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Annotated:
        return _get_serializable_type(arguments[0])
    if origin in _UNION_ORIGINS:
        # JAX's ArrayLike includes bool, but `learning_rate: true` must be rejected.
        members = [member for member in arguments if member is not bool or complex not in arguments]
        members = list(filter(None, map(_get_serializable_type, members)))
        return functools.reduce(operator.or_, members) if set(members) - {type(None)} else None
    if origin in (list, Sequence):
        if arguments == (jax.Device,):
            return None
        return types.GenericAlias(list, _get_serializable_type(arguments[0]) or Any)
    if origin is tuple:
        items = tuple(item if item is ... else _get_serializable_type(item) or Any for item in arguments)
        return types.GenericAlias(tuple, items)
    if origin in (dict, Mapping):
        return dict
    is_supported = origin is Literal or annotation in (bool, int, float, str, Path, type(None))
    return annotation if is_supported else None
