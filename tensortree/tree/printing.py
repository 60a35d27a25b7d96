"""Text summaries of trees."""

import html
from typing import Any

import jax
import numpy as np

from tensortree.tree.arithmetic import norm
from tensortree.tree.conversion import convert_tensors
from tensortree.tree.leaves import PyTree, get_dtype, has_data, is_number
from tensortree.tree.pairing import pair
from tensortree.tree.paths import flatten, get_parent_paths, paths


class PreformattedText(str):
    """A string that a notebook displays as preformatted text instead of as its `repr`."""

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self)}</pre>"


def summary(tree: PyTree, grads: PyTree = None) -> str:
    """Return a table of each leaf's shape, dtype, placement, norm and gradient norm, with totals.

    >>> print(summary({"head": {"kernel": np.ones((2, 8), "float32"), "bias": None}}))
    path      shape   dtype    placement  norm
    head
      bias    None
      kernel  (2, 8)  float32  host       4
    total: 1 leaves, 16 values, 64 B, norm 4
    """
    leaves = flatten(convert_tensors(tree))
    norm_columns = {"norm": leaves}
    if grads is not None:
        norm_columns["gradient norm"] = flatten(pair(tree, grads, ("the tree", "its gradients")))
    # One transfer fetches every norm.
    norms = jax.device_get(
        [
            {path: norm(leaf) for path, leaf in flat.items() if is_number(leaf)}
            for flat in norm_columns.values()
        ]
    )

    rows = [["path", "shape", "dtype", "placement", *norm_columns]]
    printed_parents: set[str] = set()
    for path in paths(tree):
        rows += [
            [_format_label(parent)] for parent in get_parent_paths(path) if parent not in printed_parents
        ]
        printed_parents.update(get_parent_paths(path))
        leaf = leaves[path]
        if has_data(leaf):
            norm_cells = [f"{column[path]:.4g}" if path in column else "-" for column in norms]
            rows.append(
                [
                    _format_label(path),
                    str(np.shape(leaf)),
                    str(get_dtype(leaf)),
                    _format_placement(leaf),
                    *norm_cells,
                ]
            )
        else:
            rows.append([_format_label(path), "None" if leaf is None else type(leaf).__name__])

    arrays = [leaf for leaf in leaves.values() if has_data(leaf)]
    totals = [
        f"{len(arrays):,} leaves",
        f"{sum(np.size(leaf) for leaf in arrays):,} values",
        _format_byte_count(sum(np.size(leaf) * get_dtype(leaf).itemsize for leaf in arrays)),
        *(f"{name} {norm(column):.4g}" for name, column in zip(norm_columns, norms, strict=True)),
    ]
    return PreformattedText(f"{format_table(rows)}\ntotal: {', '.join(totals)}")


def format_table(rows: list[list[str]]) -> str:
    """Format `rows` as aligned columns. No row may have more cells than the first."""
    rows = [list(map(escape_control_characters, row)) for row in rows]
    widths = [max(len(row[index]) for row in rows if index < len(row)) for index in range(len(rows[0]))]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def escape_control_characters(text: str) -> str:
    """Escape control characters, so that `text` from an untrusted file is safe to print to a terminal."""
    return text if text.isprintable() else repr(text)


def _format_label(path: str) -> str:
    return "  " * path.count("/") + escape_control_characters(path.rpartition("/")[2] or ".")


def _format_placement(leaf: object) -> str:
    if not isinstance(leaf, jax.Array):
        return "host"
    first_device, *other_devices = sorted(leaf.devices(), key=lambda device: device.id)
    return (
        f"{len(other_devices) + 1} devices"
        if other_devices
        else f"device {first_device.platform}:{first_device.id}"
    )


def _format_byte_count(byte_count: int) -> str:
    for unit, scale in [("GB", 1e9), ("MB", 1e6), ("kB", 1e3)]:
        if byte_count >= scale:
            return f"{byte_count / scale:.1f} {unit}"
    return f"{byte_count} B"
