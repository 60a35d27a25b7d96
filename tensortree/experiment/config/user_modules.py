"""Import of a config's `module:callable` references, from user directories or from installed packages.

A user module is read once and executed from memory, so the sources that a run stores are those that it ran.
"""

import ast
import contextlib
import importlib
import importlib.abc
import inspect
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from tensortree.errors import TensortreeError, format_suggestion
from tensortree.objectives.metric_set import BuiltinMetric
from tensortree.objectives.metrics import DatasetMetric, Metric

_OPTAX_REFERENCE = re.compile(r"optax([.:](contrib|losses|schedules))?[.:][a-z]\w*")


class SourceFile(NamedTuple):
    """A module's source, and the import directory that its `__file__` is in."""

    directory: Path
    source: bytes


type SourceFiles = dict[str, SourceFile]  # The keys are relative paths, such as "package/module.py".


class UserCode(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """The user modules of a config. They are in `sys.modules` only within `activate_modules`.

    `stored_files` take priority over the files on disk, and `files` gains each module that is found there.
    """

    def __init__(self, stored_files: Mapping[str, SourceFile] | None = None) -> None:
        self.files: SourceFiles = dict(stored_files or {})
        self._stored_packages = self._list_packages()
        self._directories = list(dict.fromkeys(file.directory for file in self.files.values()))
        self._modules: dict[str, ModuleType] = {}

    def import_callable(self, reference: str, directories: Sequence[Path]) -> tuple[Any, Path | None]:
        """Return the callable at `reference`, and the entry of `directories` with its module, if any."""
        module_name, _, attributes = reference.partition(":")
        package = module_name.partition(".")[0]
        if not all(map(str.isidentifier, module_name.split("."))):
            raise TensortreeError(
                "expected a module name before the colon, such as my_code for my_code.py, "
                f"found {module_name!r}"
            )
        is_stored = package in self._stored_packages
        directory = None if is_stored else next((d for d in directories if _list_sources(d, package)), None)
        if directory and (other_origin := _find_shadowing_origin(directory, package)):
            if (file := directory / f"{package}.py").is_file() or (
                directory / package / "__init__.py"
            ).is_file():
                location = file if file.is_file() else directory / package
                raise TensortreeError(
                    f"{location} has the name of another module, {other_origin}. Rename it."
                )
            directory = None
        if directory:
            self._directories += [directory] * (directory not in self._directories)
            self._read_package(package)
        importlib.invalidate_caches()
        try:
            with self.activate_modules():
                target: object = importlib.import_module(module_name)
        except ImportError as error:
            hint = "".join(f". {d} does not contain {package}.py" for d in directories[:1])
            raise TensortreeError(
                f"cannot import {module_name!r}: {error}{hint * (error.name == package)}"
            ) from None
        for attribute in attributes.split("."):
            if not hasattr(target, attribute):
                suggestion = format_suggestion(attribute, [name for name in dir(target) if name[0] != "_"])
                hint = " The run uses its stored copy; code=DIRECTORY selects a newer one." * is_stored
                raise TensortreeError(f"{module_name} has no attribute {attribute!r}. {suggestion}{hint}")
            target = getattr(target, attribute)
        if not callable(target) and not isinstance(target, Metric | DatasetMetric | BuiltinMetric):
            raise TensortreeError(f"{reference} is not callable")
        return target, directory

    @contextlib.contextmanager
    def activate_modules(self) -> Iterator[None]:
        """Make `import` resolve to these modules in all threads, and restore the previous ones on exit."""
        if not self.files:
            yield
            return
        previous_modules = self._select_loaded_modules()
        # The caller's own imports are shared if they have the same source, since they can hold state.
        if not all(map(self._has_same_source, previous_modules.values())):
            for name in previous_modules:
                del sys.modules[name]
        sys.modules.update(self._modules)
        with contextlib.ExitStack() as stack:
            # Appending prevents a user's random.py or csv.py from shadowing the standard library.
            for directory in map(str, self._directories):
                if directory not in sys.path:
                    sys.path.append(directory)
                    stack.callback(sys.path.remove, directory)
            if any(_read_bytes(file.directory / name) != file.source for name, file in self.files.items()):
                # The worker processes of a data loader inherit sys.path, but not sys.meta_path.
                sys.path.insert(0, copy_directory := stack.enter_context(tempfile.TemporaryDirectory()))
                stack.callback(sys.path.remove, copy_directory)
                write_sources(Path(copy_directory), self.files)
            sys.meta_path.insert(0, self)
            stack.callback(sys.meta_path.remove, self)
            try:
                yield
            finally:
                for name, module in self._select_loaded_modules().items():
                    if getattr(module, "__loader__", None) is self:
                        self._modules[name] = sys.modules.pop(name)
                sys.modules.update(previous_modules)

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if "." not in fullname:  # A name that is computed at runtime is not in any import statement.
            self._read_package(fullname)
        stem = fullname.replace(".", "/")
        name = next((name for name in (f"{stem}/__init__.py", f"{stem}.py") if name in self.files), None)
        member = name or next((name for name in self.files if name.startswith(f"{stem}/")), None)
        if not member:
            return None
        directory = self.files[member].directory
        spec = ModuleSpec(fullname, self, origin=name and str(directory / name), loader_state=name)
        spec.has_location = bool(name)
        spec.submodule_search_locations = None if name == f"{stem}.py" else [str(directory / stem)]
        return spec

    def exec_module(self, module: ModuleType) -> None:
        if (spec := module.__spec__) and spec.origin:  # A namespace package has no source.
            source = self.files[spec.loader_state].source
            exec(compile(source, spec.origin, "exec", dont_inherit=True), vars(module))

    def get_resource_reader(self, fullname: str) -> object:
        """Let `importlib.resources` read the data files beside the original module."""
        spec = self.find_spec(fullname)
        origin = spec and spec.origin
        return origin and SourceFileLoader(fullname, origin).get_resource_reader(fullname)

    def _list_packages(self) -> set[str]:
        return {name.partition("/")[0].removesuffix(".py") for name in self.files}

    def _select_loaded_modules(self) -> dict[str, ModuleType]:
        packages = self._list_packages()
        return {
            name: module for name, module in sys.modules.copy().items() if name.partition(".")[0] in packages
        }

    def _has_same_source(self, module: ModuleType) -> bool:
        spec, file = self.find_spec(module.__name__), getattr(module, "__file__", None)
        if not spec or not file or isinstance(module.__loader__, UserCode):
            return False
        return bool(spec.origin) and _read_bytes(Path(file)) == self.files[spec.loader_state].source

    def _read_package(self, package: str) -> None:
        """Read a top-level module or package, and all that it imports from the user directories."""
        if package in self._list_packages():
            return
        for directory in self._directories:
            if (paths := _list_sources(directory, package)) and not _find_shadowing_origin(
                directory, package
            ):
                sources = {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
                self.files = self.files | {
                    name: SourceFile(directory, text) for name, text in sources.items()
                }
                for imported in sorted(set().union(*map(_list_imported_packages, sources.values()))):
                    self._read_package(imported)
                return


def import_optax_function(reference: str) -> Any:
    """Return the public optax function at `reference`, which is safe to call with any values, or None."""
    if not _OPTAX_REFERENCE.fullmatch(reference):
        return None
    module_name, _, name = reference.replace(":", ".").rpartition(".")
    function = getattr(importlib.import_module(module_name), name, None)
    return function if inspect.isfunction(function) and function.__module__.startswith("optax.") else None


def list_python_files(directory: Path) -> list[Path]:
    """Return the importable source files in `directory` and its subpackages."""
    files = []
    for parent, directory_names, file_names in directory.walk(follow_symlinks=True):
        directory_names[:] = filter(str.isidentifier, directory_names)
        files += [parent / name for name in file_names if name.endswith(".py") and (parent / name).is_file()]
    return sorted(files)


def write_sources(directory: Path, files: SourceFiles) -> None:
    """Write `files` below `directory`."""
    for name, file in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(file.source)


def _list_sources(directory: Path, package: str) -> list[Path]:
    if package == __name__.partition(".")[0]:
        return []
    file = directory / f"{package}.py"
    if file.is_file() and not (directory / package / "__init__.py").is_file():
        return [file]
    return list_python_files(directory / package)


def _find_shadowing_origin(directory: Path, package: str) -> str | None:
    """Return the origin of the module that `import package` prefers to the one in `directory`, if any."""
    module = sys.modules.get(package)
    if module and not isinstance(getattr(module, "__loader__", None), UserCode):
        origin = getattr(module, "__file__", None)
    else:
        spec = PathFinder.find_spec(package, [*sys.path, str(directory)])
        origin = spec.origin if spec else None
    local_files = [(directory / name).resolve() for name in (f"{package}.py", f"{package}/__init__.py")]
    if origin and Path(origin).resolve() not in local_files:
        return str(origin)
    return "built-in" if package in sys.builtin_module_names else None


def _list_imported_packages(source: bytes) -> set[str]:
    """Return the top-level names in all import statements, including those inside functions."""
    names: list[str] = []
    with contextlib.suppress(SyntaxError, ValueError):  # The import reports it, if the module is used.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.append(node.module)
    return {name.partition(".")[0] for name in names}


def _read_bytes(file: Path) -> bytes | None:
    return file.read_bytes() if file.is_file() else None
