"""Lowering the training step from shapes alone, for devices that need not be this machine's."""

import dataclasses
import functools
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from tensortree.data.batches import Batch
from tensortree.sharding import BATCH_SPEC
from tensortree.train.compilation import CompiledFunctions
from tensortree.train.devices import DevicePlacement
from tensortree.train.initialization import add_loss_scaling
from tensortree.train.state import TrainState


def lower_step(functions: CompiledFunctions, state: TrainState, batch: Batch) -> jax.stages.Lowered:
    """Lower what `fit` runs, for a block of one batch."""
    config, devices = functions.config, _find_committed_devices(state)
    if devices and set(devices) != set(config.devices.devices):
        config = dataclasses.replace(
            config, devices=DevicePlacement(devices, config.devices.shard, devices[0])
        )
        functions = CompiledFunctions(config, functions.hyperparameters)
    config.require_divisible(batch.size)
    state = jax.eval_shape(
        functools.partial(add_loss_scaling, config), jax.tree.map(_get_abstract_leaf, state)
    )
    mesh = config.devices.select_mesh(config.model, state, config.get_microbatch_size(batch.size), batch.x)
    if mesh:
        state = jax.tree.map(_get_abstract_leaf, state, config.devices.get_shardings(state, mesh))
        sharding: Any = NamedSharding(mesh, PartitionSpec(None, *BATCH_SPEC))
    else:
        sharding = jax.sharding.make_single_device_sharding(config.devices.devices[0])
        state = jax.tree.map(lambda leaf: _get_abstract_leaf(leaf, sharding), state)
    block = jax.tree.map(lambda leaf: leaf.update(shape=(1, *leaf.shape), sharding=sharding), batch)
    return functions.lower_steps(state, block, batch, mesh)


def _find_committed_devices(state: TrainState) -> list[jax.Device]:
    leaves = [leaf for leaf in jax.tree.leaves(state) if getattr(leaf, "committed", True)]
    shardings = [leaf.sharding for leaf in leaves if getattr(leaf, "sharding", None)]
    devices = {device for sharding in shardings for device in sharding.device_set}
    return sorted(devices, key=lambda device: device.id)


def _get_abstract_leaf(leaf: Any, sharding: Any = None) -> jax.ShapeDtypeStruct:
    aval = jax.typeof(leaf)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)
