"""Schema validation for the JSON form of fitted preprocessing (`preprocessing.json`)."""

import functools
from typing import TYPE_CHECKING, Any, cast

from tensortree.errors import TensortreeError

if TYPE_CHECKING:
    from pydantic import TypeAdapter

JsonObject = dict[str, Any]
INVALID_PREPROCESSING = "the saved preprocessing (fitted) is corrupt, or belongs to another data type"


def validate_json[T](schema: type[T], value: object) -> T:
    """Return `value` as the `TypedDict` `schema`, or raise an error that names the first invalid key."""
    import pydantic

    try:
        validated: T = _build_type_adapter(cast(type, schema)).validate_python(value)
    except pydantic.ValidationError as error:
        first_error = error.errors()[0]
        key_path = ".".join(map(str, first_error["loc"]))
        found = "" if first_error["type"] == "missing" else f", found {first_error['input']!r:.80}"
        raise TensortreeError(f"{key_path}: {first_error['msg']}{found}".removeprefix(": ")) from None
    return validated


@functools.cache  # a table validates one schema for each of up to 10,000 columns
def _build_type_adapter(schema: type) -> "TypeAdapter[Any]":
    import pydantic

    return pydantic.TypeAdapter(schema)
