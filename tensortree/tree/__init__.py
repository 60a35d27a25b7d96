"""Paths, arithmetic, placement and summaries for any pytree. `None` is a leaf that has no data."""

from tensortree.tree.arithmetic import all_finite, axpy, copy, has_nan, norm, zeros_like
from tensortree.tree.pairing import pair
from tensortree.tree.paths import flatten, paths, select, unflatten
from tensortree.tree.placement import to_device, to_host
from tensortree.tree.printing import summary

__all__ = [
    "all_finite",
    "axpy",
    "copy",
    "flatten",
    "has_nan",
    "norm",
    "pair",
    "paths",
    "select",
    "summary",
    "to_device",
    "to_host",
    "unflatten",
    "zeros_like",
]
