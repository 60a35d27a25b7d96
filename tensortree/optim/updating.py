"""One optimizer step that leaves every leaf without a gradient unchanged."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tensortree.errors import TensortreeError
from tensortree.optim.by_path import get_frozen_paths
from tensortree.optim.optimizers import Optimizer
from tensortree.tree import pair
from tensortree.tree.leaves import PyTree, is_inexact, is_none
from tensortree.tree.paths import map_with_path

# By the class name of their state.
_UNSUPPORTED_OPTIMIZERS = {
    "LookaheadState": "optax.lookahead needs a fast and a slow copy of the parameters. For a weight average, "
    "pass average= to the Trainer",
    "DifferentiallyPrivateAggregateState": "optax.contrib.dpsgd and differentially_private_aggregate need "
    "a gradient for each example, but get the batch's",
}


def update(
    optimizer: Optimizer,
    params: PyTree,
    grads: PyTree,
    opt_state: PyTree,
    *,
    value: Any = None,
    value_fn: Callable[[PyTree], jax.Array] | None = None,
) -> tuple[PyTree, PyTree]:
    """Step `params` along `grads`, paired by path. Return the new parameters and optimizer state.

    A leaf that is frozen, holds integers or has `None` for a gradient keeps its value and its moments,
    and adds nothing to a global norm. Each leaf stays on the host or the device, as it was. Optimizers
    such as `optax.lbfgs` also need the loss as `value`, and as the function `value_fn(params)`.

    >>> from tensortree.optim import const_step
    >>> optimizer, params = const_step(0.5), {"a": np.float32(1), "b": np.float32(1)}
    >>> update(optimizer, params, {"a": 4.0, "b": None}, optimizer.init(params))[0]
    {'a': array(-1., dtype=float32), 'b': np.float32(1.0)}
    """
    state_names = validate_optimizer_state(opt_state)
    grads = jax.tree.map(
        lambda param, grad: None if param is None else grad,
        select_trainable(params, opt_state),
        pair(params, grads, ("the parameters", "the gradients")),
        is_leaf=is_none,
    )
    # The optimizer sees zeros where there is no gradient, and its updates there are dropped.
    dense_grads = jax.tree.map(
        lambda param, grad: _create_zero_grad(param) if grad is None else jnp.asarray(grad), params, grads
    )
    extra_args: dict[str, Any] = {} if value is None else {"value": value, "grad": dense_grads}
    if value_fn:
        extra_args["value_fn"] = value_fn
        if "SophiaState" in state_names:
            extra_args["obj_fn"] = value_fn
        if "SAMState" in state_names:
            extra_args = {"grad_fn": lambda params, _: jax.grad(value_fn)(params)}
    try:
        updates, new_state = optax.with_extra_args_support(optimizer).update(
            dense_grads, opt_state, params, **extra_args
        )
    except (TypeError, ValueError) as error:
        if isinstance(error, TensortreeError):  # from the loss, inside a line search
            raise
        names = f" ({', '.join(sorted(state_names))})" if state_names else ""
        provided = ", ".join(["gradients", "parameters", *extra_args])
        raise TensortreeError(f"the optimizer{names} cannot update from {provided}: {error}") from error
    new_params = jax.tree.map(_apply_update, params, grads, updates)
    return new_params, _restore_unused_moments(params, grads, opt_state, new_state)


def validate_optimizer_state(opt_state: PyTree) -> set[str]:
    """Raise for an optimizer that cannot work here. Return the class names of the optax states inside."""
    names = set()

    def record_name(node: object) -> bool:
        if hasattr(node, "_fields") and type(node).__name__.endswith("State"):
            names.add(type(node).__name__)
        return False

    jax.tree.leaves(opt_state, is_leaf=record_name)
    for name in names & _UNSUPPORTED_OPTIMIZERS.keys():
        raise TensortreeError(f"optimizer: {_UNSUPPORTED_OPTIMIZERS[name]}")
    return names - {"EmptyState", "MaskedState", "PartitionState"}


def select_trainable(params: PyTree, opt_state: PyTree) -> PyTree:
    """Return `params` with `None` for each leaf that the optimizer will not change."""
    frozen = get_frozen_paths(opt_state)
    return map_with_path(lambda path, leaf: leaf if is_inexact(leaf) and path not in frozen else None, params)


def _create_zero_grad(param: Any) -> jax.Array:
    return jnp.zeros_like(param) if is_inexact(param) else jnp.zeros(np.shape(param))


def _apply_update(param: Any, grad: Any, change: Any) -> Any:
    if grad is None:
        return param
    if isinstance(param, np.ndarray | np.generic) and not isinstance(change, jax.core.Tracer):
        return np.asarray(param + np.asarray(change), dtype=param.dtype)
    return optax.apply_updates(param, change)


def _restore_unused_moments(params: PyTree, grads: PyTree, old_state: PyTree, new_state: PyTree) -> PyTree:
    """Return `new_state` with the old moments of each leaf that had no gradient."""
    structure: Any = jax.tree.structure(params)
    is_unused = [grad is None for grad in structure.flatten_up_to(grads)]
    if not any(is_unused):
        return new_state

    def is_moment_tree(node: Any) -> bool:
        """Return whether `node` has one entry for each parameter, and not as many nested optax states."""
        try:
            entries = structure.flatten_up_to(node)
        except (ValueError, TypeError):
            return False
        return all(not isinstance(entry, tuple) or isinstance(entry, optax.MaskedNode) for entry in entries)

    def select_moments(old: Any, new: Any) -> Any:
        if not is_moment_tree(old):
            return new
        entries = zip(is_unused, structure.flatten_up_to(old), structure.flatten_up_to(new), strict=True)
        return structure.unflatten([before if unused else after for unused, before, after in entries])

    return jax.tree.map(select_moments, old_state, new_state, is_leaf=is_moment_tree)
