"""Built-in optimizers. Each computes a direction d from the gradient g, then p ← p − lr·(d + weight_decay·p).

Any hyperparameter may be a traced value, and `learning_rate` may be a schedule.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

from tensortree.errors import TensortreeError
from tensortree.tree import norm as tree_norm
from tensortree.tree.leaves import PyTree
from tensortree.validation import Fraction, NonNegativeFloat, PositiveFloat, validate_arguments

Optimizer: TypeAlias = optax.GradientTransformation  # noqa: UP040, a `type` alias is not callable
LearningRate = NonNegativeFloat | Callable[[Any], Any]  # not a `type` statement: see validation.py


class SparseCompatibleOptimizer(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """An optimizer that reports for which leaves a zero gradient is a no-op.

    Wrapping it in another optax transformation discards that information.
    """

    is_sparse_compatible: Callable[[str], bool]

    @classmethod
    def wrap_optimizer(cls, optimizer: Optimizer, is_sparse_compatible: Callable[[str], bool]) -> Optimizer:
        wrapped = cls(optimizer.init, optimizer.update)
        wrapped.is_sparse_compatible = is_sparse_compatible
        return wrapped


def supports_sparse_updates(optimizer: Optimizer, path: str) -> bool:
    """Return whether, in the leaf at `path`, an element with zero gradient keeps its value and moments."""
    return (
        isinstance(optimizer, SparseCompatibleOptimizer)
        and hasattr(optimizer, "is_sparse_compatible")
        and optimizer.is_sparse_compatible(path)
    )


@validate_arguments
def const_step(learning_rate: LearningRate = 1e-3, *, weight_decay: NonNegativeFloat = 0.0) -> Optimizer:
    """Return stochastic gradient descent without momentum: d = g."""
    optimizer = _build_optimizer(optax.identity(), learning_rate, weight_decay)
    return SparseCompatibleOptimizer.wrap_optimizer(optimizer, lambda _: _is_static_zero(weight_decay))


@validate_arguments
def momentum(
    learning_rate: LearningRate = 1e-3,
    momentum: Fraction = 0.9,
    dampening: Fraction = 0.0,
    nesterov: bool = False,
    *,
    weight_decay: NonNegativeFloat = 0.0,
) -> Optimizer:
    """Return stochastic gradient descent with momentum.

    u ← momentum·u + (1 − dampening)·g from u = 0. Then d = u, or with `nesterov` d = g + momentum·u.
    """
    if nesterov and not isinstance(dampening, jax.core.Tracer) and dampening:
        raise TensortreeError(f"momentum: nesterov needs dampening=0, found {dampening}")
    direction = optax.chain(optax.scale(1 - dampening), optax.trace(momentum, nesterov))
    return _build_optimizer(direction, learning_rate, weight_decay)


@validate_arguments
def adagrad(
    learning_rate: LearningRate = 1e-2, eps: NonNegativeFloat = 1e-10, *, weight_decay: NonNegativeFloat = 0.0
) -> Optimizer:
    """Return Adagrad: s ← s + g² from s = 0, and d = g / (√s + eps). With `eps=0`, d = 0 where s = 0."""
    optimizer = _build_optimizer(_scale_by_inverse_root(optax.trace(1.0), eps), learning_rate, weight_decay)
    return SparseCompatibleOptimizer.wrap_optimizer(optimizer, lambda _: _is_static_zero(weight_decay))


@validate_arguments
def rmsprop(
    learning_rate: LearningRate = 1e-2,
    decay: Fraction = 0.99,
    eps: NonNegativeFloat = 1e-8,
    *,
    weight_decay: NonNegativeFloat = 0.0,
) -> Optimizer:
    """Return RMSProp.

    s ← decay·s + (1 − decay)·g² from s = 0, and d = g / (√s + eps). With `eps=0`, d = 0 where s = 0.
    """
    return _build_optimizer(
        _scale_by_inverse_root(optax.ema(decay, debias=False), eps), learning_rate, weight_decay
    )


@validate_arguments
def adam(
    learning_rate: LearningRate = 1e-3,
    b1: Fraction = 0.9,
    b2: Fraction = 0.999,
    eps: PositiveFloat = 1e-8,
    weight_decay: NonNegativeFloat = 0.0,
) -> Optimizer:
    """Return Adam, or AdamW if `weight_decay` is nonzero. All leaves share the step count t.

    m ← b1·m + (1 − b1)·g and v ← b2·v + (1 − b2)·g²; d = (m / (1 − b1ᵗ)) / (√(v / (1 − b2ᵗ)) + eps).
    """
    return _build_optimizer(optax.scale_by_adam(b1, b2, eps), learning_rate, weight_decay)


@validate_arguments
def clip(
    optimizer: Optimizer, *, norm: PositiveFloat | None = None, value: PositiveFloat | None = None
) -> Optimizer:
    """Wrap `optimizer` to clip gradients elementwise to ±`value`, and then to a global norm of `norm`.

    The state has the same paths with either limit or none, so a resumed run may change them.
    """
    clipped = optax.chain(
        optax.identity() if value is None else optax.clip(value),
        optax.identity()
        if norm is None
        else optax.stateless(lambda grads, _: _clip_by_global_norm(grads, norm)),
        optimizer,
    )
    return SparseCompatibleOptimizer.wrap_optimizer(
        clipped, functools.partial(supports_sparse_updates, optimizer)
    )


def require_optimizer(name: str, optimizer: object) -> Optimizer:
    """Return `optimizer`, or raise a `TensortreeError` that names `name` if it lacks `init` or `update`."""
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TensortreeError(f"{name}: expected an optimizer, such as optim.adam(1e-3), found {optimizer!r}")
    return optimizer


def _is_static_zero(number: object) -> bool:
    return isinstance(number, int | float) and number == 0


def _clip_by_global_norm(grads: PyTree, max_norm: float) -> PyTree:
    # optax.clip_by_global_norm zeroes gradients whose squares overflow: above 256 in float16.
    scale = jnp.minimum(1, max_norm / tree_norm(grads))
    return jax.tree.map(lambda grad: (grad * scale).astype(grad.dtype), grads)


def _build_optimizer(direction: Optimizer, learning_rate: LearningRate, weight_decay: float) -> Optimizer:
    """Chain `direction`, weight decay and the learning rate. Checkpoints store these chain indices."""
    if learning_rate is None:  # optax would treat None as a learning rate of -1
        raise TensortreeError("learning_rate: expected a number or a schedule, found None")
    # add_decayed_weights requires `params` even at zero decay, and `params` is optional in optax.
    decay = optax.identity() if _is_static_zero(weight_decay) else optax.add_decayed_weights(weight_decay)
    # A constant learning rate also stores a step count, so a resumed run can switch to a schedule.
    schedule = learning_rate if callable(learning_rate) else optax.constant_schedule(learning_rate)
    return optax.chain(direction, decay, optax.scale_by_learning_rate(schedule))


def _scale_by_inverse_root(accumulator: Optimizer, eps: float) -> Optimizer:
    """Return the transformation g / (√s + eps), where `accumulator` computes s from g²."""

    def scale_gradient(grad: jax.Array, squares: jax.Array) -> jax.Array:
        root = jnp.sqrt(squares) + eps
        return jnp.where(root == 0, 0, grad / jnp.where(root == 0, 1, root))

    def compute_updates(grads: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        squares, state = accumulator.update(
            jax.tree.map(lambda grad: (grad * grad.conj()).real, grads), state
        )
        return jax.tree.map(scale_gradient, grads, squares), state

    return Optimizer(accumulator.init, compute_updates)
