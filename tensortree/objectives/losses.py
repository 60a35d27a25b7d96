"""The built-in losses. Each is `(outputs, targets) -> values` with a row for each example."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax

from tensortree.errors import TensortreeError
from tensortree.jaxprs import iterate_result_shapes
from tensortree.ops.elementwise import promote_dtype
from tensortree.tree.leaves import PyTree, describe_leaf

type LossFunction = Callable[[Any, Any], Any]
type Task = Literal["multiclass", "multilabel", "regression"]  # a binary task is one label


def compute_cross_entropy(logits: jax.Array, targets: jax.Array) -> jax.Array:
    """Return the softmax cross-entropy for class indices, or for probabilities shaped like `logits`."""
    class_count = require_arrays(logits, targets).shape[-1]
    if class_count < 2 or logits.ndim < 2:
        raise TensortreeError(
            f"expected one output for each of 2 or more classes, found {describe_leaf(logits)}. "
            "For a single output use binary_cross_entropy."
        )
    if targets.shape == logits.shape:
        return jnp.asarray(optax.softmax_cross_entropy(promote_dtype(logits), targets.astype(float)))
    labels, logits = reshape_targets(targets, logits, logits.shape[:-1]).astype(int), promote_dtype(logits)
    # Selecting by comparison has a gradient that fuses, whereas optax's gather leaves a scatter.
    label_logits = jnp.where(labels[..., None] == jnp.arange(class_count), logits, 0).sum(-1)
    values = jax.nn.logsumexp(logits, axis=-1) - label_logits
    # Under a user's jit nothing has checked the labels, and an invalid one must make the gradient NaN too.
    return values * jnp.where((labels >= 0) & (labels < class_count), 1, jnp.nan)


def get_labels(outputs: Any, targets: Any) -> Any:
    """Return class indices for `targets`, which are indices or probabilities shaped like `outputs`."""
    labels = targets.argmax(-1) if targets.shape == outputs.shape else targets
    return reshape_targets(labels, outputs, outputs.shape[:-1])


def has_single_output(outputs: Any) -> bool:
    return len(outputs.shape) == 1 or outputs.shape[-1] == 1


def has_label_targets(outputs: PyTree, targets: PyTree) -> bool:
    """Return whether `targets` are signed integers that index the last axis of `outputs`."""
    shape: tuple[int, ...] = getattr(outputs, "shape", ())
    is_integer = getattr(getattr(targets, "dtype", None), "kind", "") == "i"
    return (
        is_integer
        and len(shape) > 1
        and shape[-1] > 1
        and targets.shape[1:] in (shape[1:-1], (*shape[1:-1], 1))
    )


def create_elementwise_loss(function: LossFunction) -> LossFunction:
    """Wrap `function` so that it gets outputs and targets of equal shape, in float32 or wider."""

    def compute_values(outputs: jax.Array, targets: jax.Array) -> Any:
        outputs = promote_dtype(require_arrays(outputs, targets))
        return function(outputs, reshape_targets(targets, outputs, outputs.shape).astype(outputs.dtype))

    return compute_values


def require_arrays(outputs: PyTree, targets: PyTree) -> jax.Array:
    """Return `outputs`, after checking that it and `targets` are single arrays."""
    if not isinstance(outputs, jax.Array) or not isinstance(targets, jax.Array):
        raise TensortreeError(
            f"expected one array of outputs and one of targets, found {describe_leaf(outputs)} and "
            f"{describe_leaf(targets)}. For other pytrees, pass a function (outputs, targets) -> values."
        )
    return outputs


def reshape_targets(targets: Any, outputs: Any, shape: tuple[int, ...]) -> Any:
    """Reshape `targets` to `shape`. Only a last axis of size 1 may differ: nothing is broadcast."""
    if targets.shape not in (shape, (*shape, 1)) and (*targets.shape, 1) != shape:
        raise TensortreeError(
            f"outputs shaped {outputs.shape} need targets shaped {shape}, found {targets.shape}"
        )
    return targets.reshape(shape)


def call_loss_function(function: LossFunction, outputs: PyTree, targets: PyTree) -> PyTree:
    """Return `function(outputs, targets)`, but raise if it broadcasts `(N, 1)` against `(N,)`."""
    if isinstance(outputs, jax.Array) and isinstance(targets, jax.Array):
        longer, shorter = sorted([outputs.shape, targets.shape], key=len, reverse=True)
        if longer == (*shorter, 1) and shorter[-1] != 1:
            jaxpr = jax.make_jaxpr(function)(outputs, targets)
            if (*shorter, shorter[-1]) in iterate_result_shapes(jaxpr):
                raise TensortreeError(
                    f"outputs shaped {outputs.shape} broadcast against targets shaped {targets.shape}. "
                    "Give the targets the outputs' shape."
                )
    return function(outputs, targets)


LOSSES: dict[str, LossFunction] = {
    "cross_entropy": compute_cross_entropy,
    "binary_cross_entropy": create_elementwise_loss(optax.sigmoid_binary_cross_entropy),
    "mse": create_elementwise_loss(optax.squared_error),
    "mae": create_elementwise_loss(lambda outputs, targets: jnp.abs(outputs - targets)),
    "huber": create_elementwise_loss(optax.huber_loss),
}
CROSS_ENTROPY_LOSSES = (compute_cross_entropy, optax.softmax_cross_entropy_with_integer_labels)
_LOSSES_BY_TASK: dict[Task, tuple[LossFunction, ...]] = {
    "multiclass": (*CROSS_ENTROPY_LOSSES, optax.softmax_cross_entropy),
    "multilabel": (
        LOSSES["binary_cross_entropy"],
        optax.sigmoid_binary_cross_entropy,
        optax.sigmoid_focal_loss,
    ),
    "regression": (LOSSES["mse"], LOSSES["mae"], LOSSES["huber"]),
}


def get_task(loss: LossFunction) -> Task | None:
    """Return the task that `loss` implies, or None for an unknown function."""
    return next((task for task, losses in _LOSSES_BY_TASK.items() if loss in losses), None)
