"""Import and export of other libraries' weight files. The file suffix selects the format."""

import os
import re
from collections.abc import Callable, Container, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from tensortree.checkpoint import matrix_json, tensor_files
from tensortree.checkpoint.reading import fill_template
from tensortree.checkpoint.structure import MAX_DEPTH
from tensortree.checkpoint.tensor_files import INDEX_SUFFIX, Alias
from tensortree.checkpoint.writing import make_contiguous
from tensortree.errors import TensortreeError, format_suggestion, prefix_errors
from tensortree.filesystem import parse_local_path, replace_atomically, retry_on_change
from tensortree.tree import flatten, unflatten
from tensortree.tree.archives import read_npz
from tensortree.tree.conversion import convert_tensors, convert_to_array
from tensortree.tree.leaves import PyTree, describe_leaf, has_data, is_inexact, is_prng_key
from tensortree.validation import validate_arguments

# Not `type` statements, because the config schema reads them: see validation.py.
Globs = Sequence[str] | str
TransposeSpec = Globs | Mapping[str, Sequence[int]]
_READERS: dict[str, Callable[[Path], PyTree]] = {
    INDEX_SUFFIX: tensor_files.read_shards,
    ".safetensors": tensor_files.read_safetensors,
    ".npz": read_npz,
    ".json": matrix_json.read_tree,
}
SUFFIXES = tuple(_READERS)


@validate_arguments
def load_weights(
    path: str | os.PathLike[str],
    *,
    like: PyTree = None,
    drop: Globs = (),
    transpose: TransposeSpec = (),
    rename: Mapping[str, str] | None = None,
    partial: bool = False,
) -> PyTree:
    """Read a `.safetensors`, `.safetensors.index.json`, `.npz` or `.json` file as a tree of NumPy arrays.

    Dotted names become nested dicts. `drop` and `transpose` are globs over the file's names; `transpose`
    swaps the last two axes, or maps each glob to an axis permutation. The entries of `rename`, such as
    `{"h/*/weight": "blocks/*/kernel"}`, then apply in order. With `like`, the result has that template's
    containers, placement and floating-point dtypes, and an error lists every mismatched leaf; with `partial`,
    a warning does.
    """
    root, like = parse_local_path(path), convert_tensors(like)
    file, tree = retry_on_change(
        lambda: _read_weight_file(find_weights(root)), lambda: [root, *_list_default_files(root)]
    )
    with prefix_errors(file):
        suffix = _get_format_suffix(file)
        if suffix == ".json":
            if like is None and not (drop or transpose or rename):
                return tree
            leaves = flatten(tree)
        else:
            leaves = _rename_leaves(tree, lambda name: name.replace(".", "/"))
            if any(name.count("/") > MAX_DEPTH for name in leaves):
                raise TensortreeError(f"a tree may be at most {MAX_DEPTH} levels deep")
        leaves = _transform_leaves(leaves, drop, transpose, rename or {})
        if like is None:
            return unflatten(_resolve_aliases(leaves, leaves))
        templates = flatten(like)
        template_paths = {name.replace(".", "/"): name for name in templates}  # a key may contain dots
        leaves = _rename_leaves(leaves, lambda name: template_paths.get(name, name))
        leaves = _resolve_aliases(leaves, templates)
        leaves = {name: _cast_to_template(leaf, templates.get(name), suffix) for name, leaf in leaves.items()}
    none_leaves = {name: None for name, template in templates.items() if template is None}
    return fill_template(like, none_leaves | leaves, file, partial)


@validate_arguments
def export_weights(
    path: str | os.PathLike[str],
    tree: PyTree,
    *,
    drop: Globs = (),
    transpose: TransposeSpec = (),
    rename: Mapping[str, str] | None = None,
) -> None:
    """Write `tree` atomically in the format of the suffix. The options are those of `load_weights`."""
    file = parse_local_path(path)
    with prefix_errors(file):
        tree = convert_tensors(tree)
        leaves = {
            name: convert_to_array(leaf) if hasattr(leaf, "__array__") and not has_data(leaf) else leaf
            for name, leaf in flatten(tree).items()
        }
        suffix, leaves = _get_format_suffix(file), _transform_leaves(leaves, drop, transpose, rename or {})
        for name, leaf in leaves.items():
            if is_prng_key(leaf) or (suffix != ".json" and leaf is not None and not has_data(leaf)):
                raise TensortreeError(f"{name}: cannot store {describe_leaf(leaf)}; exclude it with drop")
        if suffix == ".json":
            with replace_atomically(file) as temporary_file:
                matrix_json.write_tree(
                    temporary_file, unflatten(leaves) if drop or transpose or rename else tree
                )
            return
        arrays = {name: make_contiguous(leaf) for name, leaf in leaves.items() if leaf is not None}
        arrays = _rename_leaves(arrays, lambda name: name.replace("/", "."))
        if suffix == INDEX_SUFFIX:
            tensor_files.write_shards(file, arrays)
            return
        with replace_atomically(file) as temporary_file:
            (tensor_files.write_npz if suffix == ".npz" else tensor_files.write_safetensors)(
                temporary_file, arrays
            )


def find_weights(path: Path) -> Path:
    """Return the weight file in `path` if it is a Hugging Face model directory, and otherwise `path`."""
    return next(filter(Path.is_file, _list_default_files(path)), path)


def is_weight_file(path: Path) -> bool:
    return find_weights(parse_local_path(path)).is_file()


def _list_default_files(directory: Path) -> list[Path]:
    """Return the weight files of a model directory, in the order of precedence that transformers uses."""
    return [directory / "model.safetensors", directory / f"model{INDEX_SUFFIX}"]


def _read_weight_file(file: Path) -> tuple[Path, PyTree]:
    with prefix_errors(file):
        if file.is_dir():
            raise TensortreeError(
                "it is a directory without model.safetensors or its index; use tt.load for a checkpoint"
            )
        read_file = _READERS[_get_format_suffix(file)]
        if not file.is_file():
            raise TensortreeError("no such file")
        return file, read_file(file)


def _resolve_aliases(leaves: dict[str, Any], expected_names: Container[str]) -> dict[str, Any]:
    """Copy the aliases in `expected_names`, and omit the others, which a tied model does not have."""
    return {
        name: np.array(leaf) if isinstance(leaf, Alias) else leaf
        for name, leaf in leaves.items()
        if name in expected_names or not isinstance(leaf, Alias)
    }


def _get_format_suffix(file: Path) -> str:
    for suffix in SUFFIXES:
        if file.name.lower().endswith(suffix):
            return suffix
    is_pickle = file.suffix.lower() in (".pt", ".pth", ".bin", ".pkl", ".ckpt")
    hint = " A pickle can run code, so save its tensors as safetensors first." * is_pickle
    raise TensortreeError(f"the name of a weight file ends in one of {', '.join(SUFFIXES)}.{hint}")


def _transform_leaves(
    leaves: dict[str, Any], drop: Globs, transpose: TransposeSpec, rename: Mapping[str, str]
) -> dict[str, Any]:
    dropped = {name for glob in _normalize_globs(drop) for name in _match_glob(glob, leaves)}
    leaves = {name: leaf for name, leaf in leaves.items() if name not in dropped}
    axes_by_glob = transpose if isinstance(transpose, Mapping) else dict.fromkeys(_normalize_globs(transpose))
    # Only the first matching glob applies to a leaf; otherwise two swaps would cancel.
    axes_by_name = {
        name: axes_by_glob[glob]
        for glob in reversed(list(axes_by_glob))
        for name in _match_glob(glob, leaves)
    }
    for name, axes in axes_by_name.items():
        try:
            leaves[name] = (
                np.swapaxes(leaves[name], -1, -2) if axes is None else np.transpose(leaves[name], axes)
            )
        except (ValueError, TypeError):
            axes_description = "" if axes is None else f" to the axes {axes}"
            raise TensortreeError(
                f"{name}: cannot transpose {describe_leaf(leaves[name])}{axes_description}"
            ) from None
    for glob, new_name in rename.items():
        if glob.count("*") != new_name.count("*"):
            raise TensortreeError(f"rename: {glob!r} and {new_name!r} need the same number of *")
        template = new_name.replace(".", "/").replace("%", "%%").replace("*", "%s")
        new_names = {name: template % groups for name, groups in _match_glob(glob, leaves).items()}
        leaves = _rename_leaves(leaves, lambda name: new_names.get(name, name))  # noqa: B023, called immediately
    return leaves


def _normalize_globs(globs: Globs) -> Sequence[str]:
    return [globs] if isinstance(globs, str) else globs


def _match_glob(glob: str, leaves: dict[str, Any]) -> dict[str, tuple[str, ...]]:
    """Return the text that each `*` captures, for each name that `glob` matches. `.` equals `/`."""
    pattern = re.compile("(.*)".join(map(re.escape, glob.replace(".", "/").split("*"))), re.DOTALL)
    captures = {
        name: match.groups() for name in leaves if (match := pattern.fullmatch(name.replace(".", "/")))
    }
    if not captures:
        raise TensortreeError(f"the pattern {glob!r} matches no leaf. {format_suggestion(glob, leaves)}")
    return captures


def _rename_leaves(leaves: dict[str, Any], get_new_name: Callable[[str], str]) -> dict[str, Any]:
    old_names: dict[str, str] = {}
    for name in leaves:
        old_name = old_names.setdefault(new_name := get_new_name(name), name)
        if isinstance(leaves[old_name], Alias):  # a stored tensor takes precedence
            old_names[new_name] = name
        elif old_name != name and not isinstance(leaves[name], Alias):
            raise TensortreeError(f"{old_name!r} and {name!r} would both be renamed to {new_name!r}")
    return {new_name: leaves[name] for new_name, name in old_names.items()}


def _cast_to_template(leaf: Any, template: Any, suffix: str) -> Any:
    """Cast `leaf` to the dtype of `template`, unless the cast would truncate a fraction or overflow."""
    if not has_data(leaf) or not hasattr(template, "dtype") or is_prng_key(template):
        return leaf
    leaf = np.asarray(leaf)
    if suffix == ".json" and leaf.shape in ((*template.shape, 1), (1, *template.shape)):
        leaf = leaf.reshape(template.shape)  # the format has no vectors
    with np.errstate(all="ignore"):
        cast = leaf.astype(template.dtype, copy=False)
    if jnp.issubdtype(template.dtype, jnp.floating) and is_inexact(leaf) and not np.iscomplexobj(leaf):
        return cast if cast is leaf or np.array_equal(np.isfinite(cast), np.isfinite(leaf)) else leaf
    return cast if np.array_equal(cast, leaf) else leaf
