"""Parsing of the entries of `train.callbacks`."""

import functools
from collections.abc import Callable

from tensortree.errors import TensortreeError
from tensortree.experiment.config.annotations import get_parameters
from tensortree.experiment.config.origins import KeyPath
from tensortree.experiment.config.schema import SchemaParser
from tensortree.train import Callback

type CallbackFactory = Callable[[], Callback]

_INTERVAL_PARAMETERS = get_parameters(Callback.__init__, "every")


def parse_callback(parser: SchemaParser, keys: KeyPath, value: object) -> CallbackFactory:
    """Validate one callback entry, and return a function that creates the callback.

    The keys other than `type` are passed to a class's constructor, or to a function after `(state, record)`.
    """
    values = dict(value) if isinstance(value, dict) else {"type": value}
    with parser.document.locate_errors(keys):
        if ":" not in (reference := str(values.pop("type", None))):
            raise TensortreeError(f"expected module:callable or {{type: module:callable}}, found {value!r}")
        target = parser.import_reference(keys, reference)
        is_class = isinstance(target, type)
        parameters = dict(list(get_parameters(target).items())[0 if is_class else 2 :])
    arguments = parser.parse_section(keys, values, {**parameters, **_INTERVAL_PARAMETERS})
    interval = arguments["every"] if "every" in parameters else arguments.pop("every")
    return lambda: Callback(
        target(**arguments) if is_class else functools.partial(target, **arguments), interval
    )
