"""The objective protocol, and its adapter for a user's function."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from tensortree.data.batches import Batch
from tensortree.errors import TensortreeError, prefix_errors
from tensortree.objectives.losses import Task, has_label_targets
from tensortree.objectives.metric_set import UNALIGNED_LABELS_KEY, MetricSet
from tensortree.objectives.weights import (
    WeightedSum,
    exclude_ignored_labels,
    is_array,
    pair_with_weights,
    sum_row_weights,
    sum_weighted,
    zero_unweighted_targets,
)
from tensortree.tree.leaves import PyTree
from tensortree.validation import get_signature

_OPTIONAL_ARGUMENTS = ("key", "params", "step", "train")


class LinearHead(NamedTuple):
    """Represents the logits `inputs @ kernel + bias` without computing them."""

    inputs: jax.Array  # [batch, ..., features]
    kernel: jax.Array  # [features, classes]
    bias: jax.Array | None

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.inputs.shape[:-1], self.kernel.shape[1]


class ApplyFunction(Protocol):
    """The model's forward pass, bound to the current variables and to the batch's mask."""

    #: The inputs and outputs of each call of the whole model outside a nested transformation.
    calls: list[tuple[PyTree, PyTree]]

    def __call__(self, x: PyTree) -> PyTree: ...

    def apply_until_head(self, x: PyTree, labels: jax.Array) -> PyTree:
        """Return the outputs, or a `LinearHead` instead if they are large logits for `labels`."""
        ...


@dataclass(frozen=True)
class ObjectiveContext:
    """The inputs of an objective other than the model and the batch."""

    key: jax.Array
    params: PyTree
    step: jax.Array
    train: bool
    loss_scale: Any
    metrics: MetricSet
    postprocess: Callable[[Any], Any]


class LossOutput(NamedTuple):
    """The result of an objective for one batch."""

    scaled_loss: jax.Array  # the mean loss times the loss scale, which is differentiated
    terms: dict[str, WeightedSum]  # "loss" is among them
    row_weights: jax.Array  # each example's total weight in the loss
    outputs: PyTree
    batch: Batch  # as metrics see it: an ignored label has weight 0
    row_values: dict[str, PyTree]  # from `MetricSet.compute_row_values`


class Objective(Protocol):
    @property
    def name(self) -> str:
        """The name that checkpoints store."""
        ...

    @property
    def task(self) -> Task | None: ...

    def compute_loss(self, apply: ApplyFunction, batch: Batch, context: ObjectiveContext) -> LossOutput:
        """Compute the loss for `batch`, whose `x` is preprocessed and whose `loss_weights` are resolved."""
        ...


@dataclass
class FunctionObjective:
    """Adapts `function(apply, batch, key)`, which may also name `params`, `step` and `train`."""

    function: Callable[..., Any]
    name: str = field(init=False)
    task: Task | None = None

    def __post_init__(self) -> None:
        self.name = get_function_name(self.function)
        if not callable(self.function):
            raise TensortreeError(
                f"objective: expected a function (apply, batch, key), found {self.function!r}. "
                "Pass the name of a loss as loss=."
            )
        signature = get_signature(self.function)
        names = list(signature.parameters)
        self._keywords = [name for name in names[2:] if name in _OPTIONAL_ARGUMENTS]
        self.uses_step = "step" in self._keywords
        third_parameters = list(signature.parameters.values())[2:3]
        self._takes_positional_key = "key" not in names and any(
            parameter.name not in _OPTIONAL_ARGUMENTS
            and parameter.default is parameter.empty
            and parameter.kind not in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD)
            for parameter in third_parameters
        )
        try:
            signature.bind(*[None] * (2 + self._takes_positional_key), **dict.fromkeys(self._keywords))
        except TypeError as error:
            raise TensortreeError(
                f"objective: expected {self.name}(apply, batch, key), which may also name params, step and "
                f"train: {error}. Pass a function of (outputs, targets) as loss=."
            ) from None

    def compute_loss(self, apply: ApplyFunction, batch: Batch, context: ObjectiveContext) -> LossOutput:
        zeroed = zero_unweighted_targets(batch).y  # a finite target of weight 0 may still be a model input
        batch = batch._replace(
            y=jax.tree.map(lambda y, zero: jnp.where(jnp.isfinite(y), y, zero), batch.y, zeroed)
        )
        keywords = {name: getattr(context, name) for name in self._keywords}
        result = self.function(apply, batch, *[context.key][: self._takes_positional_key], **keywords)
        with prefix_errors(f"objective {self.name}"):
            values = split_terms(result)
            has_outputs = "outputs" in values
            outputs = values.pop("outputs", None)
            if context.metrics.metrics and not has_outputs:
                outputs = _find_outputs(apply.calls, batch)
            pairs = {name: _pair_term(name, term, batch) for name, term in values.items()}
        loss_shape, label_shape = pairs["loss"][0][0].shape, np.shape(batch.y) if is_array(batch.y) else ()
        is_unaligned = min(len(loss_shape), len(label_shape)) > 1 and loss_shape[:2] != label_shape[:2]
        if has_label_targets(outputs, batch.y):
            batch = exclude_ignored_labels(batch, outputs.shape[:-1])
        batch = zero_unweighted_targets(batch)
        row_values = context.metrics.compute_row_values(outputs, batch.y, context.postprocess)
        row_values |= {UNALIGNED_LABELS_KEY: ()} if is_unaligned else {}
        return create_loss_output(pairs, outputs, batch, row_values, context)


def get_function_name(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)


def split_terms(result: PyTree) -> dict[str, PyTree]:
    """Return the named terms in the `result` of a loss or an objective. Any other result is the loss."""
    return dict(result) if isinstance(result, Mapping) and "loss" in result else {"loss": result}


def create_loss_output(
    pairs: dict[str, list[tuple[jax.Array, jax.Array]]],
    outputs: PyTree,
    batch: Batch,
    row_values: dict[str, PyTree],
    context: ObjectiveContext,
) -> LossOutput:
    """Build the result from each term's `(values, weights)` pairs."""
    terms = {name: sum_weighted(term_pairs) for name, term_pairs in pairs.items()}
    scaled_loss = terms["loss"].compute_mean() * context.loss_scale
    return LossOutput(scaled_loss, terms, sum_row_weights(pairs["loss"]), outputs, batch, row_values)


def _pair_term(name: str, values: PyTree, batch: Batch) -> list[tuple[jax.Array, jax.Array]]:
    """Pair a term with its weights. A term without a row for each example counts as its mean for each."""
    is_single = is_array(values) or np.isscalar(values)
    has_integer_targets = is_array(batch.y) and batch.y.dtype.kind == "i"
    if is_single and np.shape(values)[:1] != (batch.size,):
        if name != "loss" or batch.loss_weights is None:
            values = jnp.full(batch.size, jnp.mean(values))
    elif is_single and has_integer_targets and values.shape[: batch.y.ndim] == batch.y.shape:
        batch = exclude_ignored_labels(batch, batch.y.shape)
    with prefix_errors(name):
        return pair_with_weights(values, batch)


def _find_outputs(calls: list[tuple[PyTree, PyTree]], batch: Batch) -> PyTree:
    candidates = [outputs for x, outputs in calls if x is batch.x or len(calls) == 1]
    if not candidates:
        raise TensortreeError(
            f"metrics need the model's outputs, but none of the {len(calls)} calls was apply(batch.x). "
            'Return them under the key "outputs".'
        )
    return candidates[0]
