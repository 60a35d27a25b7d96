"""Validation of config sections, with function signatures as the schema."""

import inspect
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from pydantic.alias_generators import to_snake

from tensortree import nn
from tensortree.errors import TensortreeError, format_suggestion, lookup_option
from tensortree.experiment.config.annotations import Parameters, convert_value, expand_aliases, get_parameters
from tensortree.experiment.config.components import (
    LAYERS,
    OPTIMIZERS,
    SCHEDULES,
    Component,
    Registry,
)
from tensortree.experiment.config.document import Document, JsonObject
from tensortree.experiment.config.origins import KeyPath
from tensortree.experiment.config.trust import ImportPolicy
from tensortree.experiment.config.user_modules import UserCode, import_optax_function
from tensortree.filesystem import parse_local_path
from tensortree.optim.optimizers import Optimizer


class SchemaParser:
    """A validator for the values of `document`.

    `code_directories` starts with the `code` section and gains each directory that provides a module.
    `references` gains each imported `module:callable`, except the functions of optax.
    """

    def __init__(self, document: Document, code: UserCode, policy: ImportPolicy) -> None:
        self.document, self._code, self._policy = document, code, policy
        self.references: list[str] = []
        is_trusted = not policy.untrusted_path or document.get_origin(("code",)).is_override
        entries = (document.values.get("code") or []) if is_trusted else []
        self.code_directories = [
            self._resolve_path(("code",), Path(str(entry)))
            for entry in (entries if isinstance(entries, list) else [entries])
        ]

    def import_reference(self, keys: KeyPath, reference: str) -> Any:
        """Import the `module:callable` that is written at `keys`, or in the key `type` there."""
        if function := import_optax_function(reference):
            return function
        if self._policy.untrusted_path and not self.document.is_from_override(reference):
            raise TensortreeError(
                f"{reference} is code, and this user did not train {self._policy.untrusted_path} with its "
                "current config and sources. Importing it can run any program: if you trust it, pass "
                "--trust-code, or trust_code=True in Python."
            )
        origins = map(self.document.get_origin, [(*keys, "type"), keys, ()])
        directories = [
            origin.base_directory
            for origin in origins
            if origin.is_override or self._policy.searches_config_directory
        ]
        function, directory = self._code.import_callable(reference, [*self.code_directories, *directories])
        if directory and directory not in self.code_directories:
            self.code_directories.append(directory)
        self.references += [reference] * (reference not in self.references)
        return function

    def parse_component(
        self, keys: KeyPath, value: object, registry: Registry, extra_parameters: Parameters | None = None
    ) -> Component:
        """Validate a type name, or a mapping of `type` and arguments that can include `extra_parameters`."""
        values = {"type": value} if isinstance(value, str) else value
        factories = registry.get_factories_by_name()
        with self.document.locate_errors(keys):
            if not isinstance(values, dict):
                raise TensortreeError(f"expected a mapping with the key 'type', found {value!r}")
            if "type" not in values:
                raise TensortreeError(
                    f"the key 'type' is missing from {list(values)}. {format_suggestion('', factories)}"
                )
        type_name = str(values["type"])
        is_reference = ":" in type_name
        with self.document.locate_errors((*keys, "type")):
            if is_reference:
                factory = self.import_reference(keys, type_name)
            else:
                factory = lookup_option(registry.category, to_snake(type_name), factories)
            all_parameters = get_parameters(factory)
        # The **kwargs of a built-in factory are excluded, because they would accept a misspelled key.
        parameters = {
            name: parameter
            for name, parameter in all_parameters.items()
            if is_reference or parameter.kind is not parameter.VAR_KEYWORD
        }
        arguments = self.parse_section(
            keys,
            {key: item for key, item in values.items() if key != "type"},
            {**parameters, **(extra_parameters or {})},
            registry.get_injected_parameters(factory),
        )
        return Component(self.document, keys, registry, type_name, factory, arguments)

    def parse_section(
        self, keys: KeyPath, values: object, parameters: Parameters, injected_names: Collection[str] = ()
    ) -> JsonObject:
        """Validate `values` against `parameters`, and add the defaults that YAML can express."""
        values = {} if values is None else values
        if not isinstance(values, dict):
            with self.document.locate_errors(keys):
                raise TensortreeError(f"expected a mapping, found {values!r}")
        named_parameters = {name: p for name, p in parameters.items() if p.kind is not p.VAR_KEYWORD}
        if len(named_parameters) == len(parameters):
            for name in values:
                with self.document.locate_errors((*keys, name)):
                    lookup_option("key", name, named_parameters)
        arguments = {}
        for name, parameter in named_parameters.items():
            if name in values:
                arguments[name] = self._parse_argument((*keys, name), values[name], parameter)
            elif name in injected_names or (name, parameter.kind) == ("args", parameter.VAR_POSITIONAL):
                continue
            elif parameter.default is parameter.empty:
                with self.document.locate_errors(keys):
                    raise TensortreeError(f"the key {name!r} is missing")
            elif _is_serializable(parameter.default):
                arguments[name] = parameter.default
        return arguments | {name: value for name, value in values.items() if name not in named_parameters}

    def _parse_argument(self, keys: KeyPath, value: object, parameter: inspect.Parameter) -> object:
        annotation = expand_aliases(parameter.annotation)
        if parameter.name == "learning_rate" and isinstance(value, dict):
            return self.parse_component(keys, value, SCHEDULES)
        if annotation == expand_aliases(Mapping[str, Optimizer]) and isinstance(value, dict):
            return {
                name: self.parse_component((*keys, name), item, OPTIMIZERS) for name, item in value.items()
            }
        if parameter.kind is parameter.VAR_POSITIONAL:
            with self.document.locate_errors(keys):
                items = convert_value(value, list[object])
            item_parameter = parameter.replace(kind=parameter.KEYWORD_ONLY)
            return [self._parse_argument((*keys, i), item, item_parameter) for i, item in enumerate(items)]
        if annotation is nn.Layer or (annotation == nn.Layer | None and value is not None):
            return self.parse_component(keys, value, LAYERS)
        if _is_serializable(parameter.default) and json.dumps(value) == json.dumps(parameter.default):
            return parameter.default
        with self.document.locate_errors(keys):
            value = convert_value(value, annotation)
        return self._resolve_path(keys, value) if isinstance(value, Path) else value

    def _resolve_path(self, keys: KeyPath, path: Path) -> Path:
        with self.document.locate_errors(keys):
            path = parse_local_path(path)
        try:
            return (self.document.get_origin(keys).base_directory / path).resolve()
        except (ValueError, RuntimeError, OSError) as error:
            with self.document.locate_errors(keys):
                raise TensortreeError(f"{str(path)!r} is not a valid path: {error}") from None


def _is_serializable(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_serializable, value))
    return isinstance(value, str | int | float | None)
