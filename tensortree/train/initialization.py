"""Creating the initial training state."""

import dataclasses
import warnings
from typing import Any

import jax
import numpy as np

from tensortree.errors import TensortreeError
from tensortree.nn.context import ApplyContext
from tensortree.ops.elementwise import promote_dtype
from tensortree.optim.by_path import get_frozen_paths
from tensortree.optim.updating import validate_optimizer_state
from tensortree.train import precision
from tensortree.train.analysis.dataflow import find_integers_used_as_floats
from tensortree.train.phases import init_optimizers
from tensortree.train.state import TrainState, derive_stream_key
from tensortree.train.step_config import StepConfig
from tensortree.tree import flatten, to_device
from tensortree.tree.leaves import PyTree, describe_leaf, get_dtype, is_inexact, is_number
from tensortree.tree.paths import map_with_path

_TRAINER_EXTRAS = ("average", "averaged_steps", "loss_scaling")


def init_state(config: StepConfig, x: PyTree, seed: int) -> TrainState:
    """Return the state at step 0 for inputs shaped like the batch `x`."""
    step, key = jax.device_put((np.int32(0), np.array([0, seed], np.uint32)))
    x = precision.cast_floats(config.preprocess(x), np.float64 if str(config.dtype) == "float64" else None)
    shape: tuple[int, ...] = getattr(x, "shape", ())
    if config.model.traits.takes_images and len(shape) == 4 and shape[1] in (1, 3) and min(shape[2:]) >= 8:
        warnings.warn(
            f"images are [batch, height, width, channels], but {shape} seems to have its channels "
            "first. If so, give the Trainer preprocess=lambda x: x.transpose(0, 2, 3, 1).",
            stacklevel=4,
        )

    def init_variables(key: jax.Array) -> TrainState:
        variables = config.model.init(derive_stream_key(key, "init"), x)
        if not isinstance(variables, tuple) or len(variables) != 2:
            raise TensortreeError(
                f"the model's init must return (params, model_state), found {describe_leaf(variables)}. "
                "nn.from_function(apply, params) makes a model of a function."
            )
        return TrainState(step, _create_master_params(config, variables[0]), variables[1], None, key)

    has_weights = config.model.traits.has_initial_weights
    state = init_variables(key) if has_weights else config.devices.compute_state(init_variables, key)
    _reject_integer_weights(config, state, x)
    return reset_optimizer(config, state)


def reset_optimizer(config: StepConfig, state: TrainState) -> TrainState:
    """Return `state` with a new optimizer state and weight average."""
    extras = {name: value for name, value in state.extras.items() if name not in _TRAINER_EXTRAS}
    state = config.devices.transfer_state(
        promote_trainable_params(config, state.replace(opt_state=None, extras=extras))
    )

    def init_optimizer_state(params: PyTree) -> TrainState:
        # Op by op, each distinct shape compiles once. Under jit each leaf does, but in one program.
        shapes = [np.shape(leaf) for leaf in jax.tree.leaves(params)]
        has_repeated_shapes = len(shapes) > 10 * len(set(shapes))
        opt_state = (
            init_optimizers(config.phases, params) if has_repeated_shapes else config.init_optimizers(params)
        )
        return TrainState(state.step, params, None, opt_state, state.key)

    state = state.replace(
        opt_state=config.devices.compute_state(init_optimizer_state, state.params).opt_state
    )
    validate_optimizer_state(state.opt_state)
    if config.average:
        extras |= {"average": config.select_averaged(state), "averaged_steps": to_device(np.int32(0))}
    return prepare_state(config, state.replace(extras=extras))


def prepare_state(config: StepConfig, state: TrainState) -> TrainState:
    """Return `state` on the trainer's devices, with a loss scale if the precision needs one."""
    return config.devices.transfer_state(add_loss_scaling(config, state))


def add_loss_scaling(config: StepConfig, state: TrainState) -> TrainState:
    if not config.scales_loss or "loss_scaling" in state.extras:
        return state
    return state.replace(extras=state.extras | {"loss_scaling": to_device(precision.create_loss_scaling())})


def promote_trainable_params(config: StepConfig, state: TrainState) -> TrainState:
    """Return `state` without trainable parameters in half precision, in which small updates vanish."""
    if any(getattr(leaf, "itemsize", 4) < 4 for leaf in jax.tree.leaves(state.params)):
        return dataclasses.replace(state, params=_create_master_params(config, state.params))
    return state


def _create_master_params(config: StepConfig, params: PyTree) -> PyTree:
    """Promote trainable parameters to float32 or wider."""
    flatten(params)  # rejects two leaves with one path before any training
    abstract_state = TrainState(None, params, None, config.init_optimizers.eval_shape(params), None)  # type: ignore[arg-type]
    trainable = flatten(config.select_trainable(abstract_state))
    dtype = None if config.dtype is None else np.promote_types(config.dtype, np.float32)

    def promote_leaf(path: str, leaf: Any) -> Any:
        # Naming the dtype also ends weak typing.
        return leaf if trainable[path] is None else precision.cast_floats(promote_dtype(leaf), dtype)

    return map_with_path(promote_leaf, params)


def _reject_integer_weights(config: StepConfig, state: TrainState, x: PyTree) -> None:
    """Raise for a parameter such as `0` written for `0.0`, which would never train."""
    # A narrower integer is a deliberate choice, as for quantized weights.
    candidates = {
        path
        for path, leaf in flatten(state.params).items()
        if is_number(leaf) and not is_inexact(leaf) and get_dtype(leaf).itemsize >= 4
    }
    if not candidates:
        return
    candidates -= get_frozen_paths(config.init_optimizers.eval_shape(state.params), explicit_only=True)

    def apply(params: PyTree) -> PyTree:
        context = ApplyContext(derive_stream_key(state.key, "init"))
        return config.model.apply_with_context(params, state.model_state, jax.device_put(x), context)

    if paths := [path for path in find_integers_used_as_floats(apply, state.params) if path in candidates]:
        raise TensortreeError(
            f"these parameters are integers, so they cannot train, but the model uses them as floats: "
            f"{', '.join(paths)}. To train them, write 0.0 for 0; to freeze them, give them optim.frozen()."
        )
