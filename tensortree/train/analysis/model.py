"""Properties of a traced forward pass."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend import core

from tensortree.backend import Backend
from tensortree.data.batches import Batch
from tensortree.jaxprs import Jaxpr, iterate_equations, iterate_result_shapes
from tensortree.nn.embeddings import record_lookups
from tensortree.train.analysis.dataflow import is_broadcast_against_rows
from tensortree.tree import flatten
from tensortree.tree.leaves import PyTree


@jax.tree_util.register_static  # so that jit caches one for each input signature
@dataclass(frozen=True, eq=False)
class ModelAnalysis:
    outputs: PyTree  # shapes
    vocabulary_sizes: dict[str, int]  # by the path of each input of token ids
    values_per_row: int
    is_slow_in_loop: bool
    final_activation: str | None  # "sigmoid" or "softmax"
    broadcasts_targets: bool


def analyze_model(
    forward: Callable[[Any, Batch], PyTree], state: PyTree, batch: Batch, backend: Backend
) -> ModelAnalysis:
    """Trace `forward(state, batch)` and return its properties."""
    vocabulary_sizes: dict[str, int] = {}

    def forward_and_record(state: PyTree, batch: Batch) -> PyTree:
        with record_lookups() as lookups:
            outputs = forward(state, batch)
        for path, leaf in flatten({"x": batch.x}).items():
            if sizes := [len(table) for ids, table in lookups if ids is leaf]:
                vocabulary_sizes[path] = min(sizes)
        return outputs

    jaxpr, outputs = jax.make_jaxpr(forward_and_record, return_shape=True)(state, batch)
    _, batch_variables = jax.tree.unflatten(jax.tree.structure((state, batch)), jaxpr.jaxpr.invars)
    target_variables = jax.tree.leaves(batch_variables.y)
    return ModelAnalysis(
        outputs,
        vocabulary_sizes,
        max(count_values(jaxpr) // batch.size, 1),
        is_slow_in_loop(jaxpr, backend),
        find_final_activation(jaxpr.jaxpr),
        any(is_broadcast_against_rows(jaxpr.jaxpr, target) for target in target_variables),
    )


def count_values(jaxpr: Jaxpr) -> int:
    """Return the total size of all results in `jaxpr`, an upper bound on the values held at once."""
    return sum(map(math.prod, iterate_result_shapes(jaxpr)))


def find_final_activation(jaxpr: core.Jaxpr) -> str | None:
    """Return "sigmoid" or "softmax" if the only result comes directly from that function."""
    if len(jaxpr.outvars) != 1:
        return None
    producers = {id(variable): equation for equation in jaxpr.eqns for variable in equation.outvars}
    last = producers.get(id(jaxpr.outvars[0]))
    while last and last.primitive.name in ("reshape", "squeeze", "slice", "convert_element_type"):
        last = producers.get(id(last.invars[0]))
    if not last:
        return None
    if last.primitive.name == "div":
        numerator = producers.get(id(last.invars[0]))
        return "softmax" if numerator and numerator.primitive.name == "exp" else None
    if len(inner := list(core.jaxprs_in_params(last.params))) == 1:
        return find_final_activation(inner[0])
    return "sigmoid" if last.primitive.name == "logistic" else None


def is_slow_in_loop(jaxpr: Jaxpr, backend: Backend) -> bool:
    """Return whether `jaxpr` has a convolution that XLA would run 10 to 25 times slower inside a loop.

    On a CPU, XLA's fast convolution takes channels last only. It transposes other layouts, which every
    automatic convolution gradient has, only outside loops.
    """
    return backend.is_cpu and any(
        not _is_channels_last(equation.params["dimension_numbers"])
        for equation in iterate_equations(jaxpr)
        if equation.primitive is core.primitives.conv_general_dilated_p
    )


def _is_channels_last(layout: jax.lax.ConvDimensionNumbers) -> bool:
    last = len(layout.lhs_spec) - 1
    images, kernel = (0, last, *range(1, last)), (last, last - 1, *range(last - 1))
    return tuple(map(tuple, layout)) == (images, kernel, images)
