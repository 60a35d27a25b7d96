"""Which devices share a batch, and how the state is sharded over them. XLA adds the collectives."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tensortree import distributed
from tensortree.backend import get_default_device
from tensortree.errors import TensortreeError
from tensortree.nn import Layer
from tensortree.sharding import BATCH_SPEC
from tensortree.train.state import TrainState, map_by_parameter
from tensortree.tree import flatten, to_device
from tensortree.tree.leaves import PyTree, count_bytes, describe_leaf, is_prng_key
from tensortree.tree.paths import match_paths

MIN_ROWS_PER_CORE = 8
LARGE_EXAMPLE_SIZE = 256  # values in an example, from which one row saturates a core
MAX_STATE_BYTES_PER_CORE = 64 * 2**20  # each core holds and updates a copy of the state
MIN_SHARDED_SIZE = 1024  # a smaller leaf saves no memory worth a collective

ShardOption = bool | Mapping[str, bool | int]


class DevicePlacement:
    """`mesh` is None on one device. Otherwise the state is placed on it, and every batch is split over it."""

    def __init__(
        self,
        devices: int | Sequence[jax.Device] | None,
        shard: ShardOption,
        default: jax.Device | None = None,
    ) -> None:
        default = default or get_default_device()
        self.shard, self.allows_cpu_data_parallelism = shard, False
        if devices is None or isinstance(devices, int):
            visible = jax.devices(default.platform)
            self.allows_cpu_data_parallelism = (
                devices is None
                and default.platform == "cpu"
                and distributed.is_single_process()
                and not shard
            )
            count = (1 if self.allows_cpu_data_parallelism else len(visible)) if devices is None else devices
            if not 0 < count <= len(visible):
                raise TensortreeError(f"devices={count} exceeds the {len(visible)} available devices")
            devices = visible[:count] if count > 1 else [default]
        self.devices = sorted(dict.fromkeys(devices), key=lambda device: device.process_index)
        counts = np.bincount([device.process_index for device in self.devices], minlength=jax.process_count())
        if counts.min() != counts.max() or not self.devices:
            raise TensortreeError(f"devices: each process needs the same number, found {counts.tolist()}")
        self.mesh = None if self.devices == [default] else _create_mesh(self.devices)

    def select_mesh(self, model: Layer, state: TrainState, row_count: int, x: PyTree) -> Mesh | None:
        """Return the mesh for `row_count` examples like `x`. Only sizes decide, so a resumed run agrees.

        On a CPU, `configure` exposes each core as a device. Convolutions, recurrences and attention are many
        small operations, each of which XLA splits over the cores. With its own rows, a core waits for the
        others only once a step.
        """
        if not self.allows_cpu_data_parallelism or not model.traits.prefers_data_parallelism:
            return self.mesh
        cores = jax.local_devices(backend="cpu")
        is_large = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(x)) >= LARGE_EXAMPLE_SIZE
        max_count = min(len(cores), row_count // (1 if is_large else MIN_ROWS_PER_CORE))
        count = max((count for count in range(1, max_count + 1) if row_count % count == 0), default=1)
        fits_in_memory = count > 1 and count_bytes(state) <= MAX_STATE_BYTES_PER_CORE
        return _create_mesh(cores[:count]) if fits_in_memory else None

    def require_divisible(self, batch_size: int, accumulate: int) -> None:
        if len(self.devices) > 1 and batch_size % (divisor := len(self.devices) * accumulate):
            sizes = sorted({max(batch_size // divisor, 1) * divisor, -(-batch_size // divisor) * divisor})
            raise TensortreeError(
                f"batch_size={batch_size} must be divisible by devices={len(self.devices)} * "
                f"accumulate={accumulate}; use {' or '.join(map(str, sizes))}, or fewer devices."
            )

    def get_shardings(self, state: TrainState, mesh: Mesh) -> TrainState:
        """Return a sharding for each leaf. A moment or an average is sharded as its parameter is."""
        axes = _select_sharded_axes(state.params, self.shard, mesh.size) if self.shard else {}

        def get_sharding(parameter_path: str | None, _: Any) -> NamedSharding:
            axis = None if parameter_path is None else axes.get(parameter_path)
            spec = PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, *BATCH_SPEC)
            return NamedSharding(mesh, spec)

        return map_by_parameter(get_sharding, state)

    def constrain_state(self, state: TrainState, mesh: Mesh | None) -> TrainState:
        """Pin the shardings under jit. If the partitioner chose others, the next call would compile again."""
        if mesh:
            state = jax.lax.with_sharding_constraint(state, self.get_shardings(state, mesh))
        return state

    def constrain_replicated[T](self, results: T) -> T:
        """Replicate `results` under jit, so that every process can read them."""
        if self.mesh:
            results = jax.lax.with_sharding_constraint(results, NamedSharding(self.mesh, PartitionSpec()))
        return results

    def compute_state(self, function: Callable[[Any], TrainState], argument: Any) -> TrainState:
        """Return `function(argument)`. With `shard`, each device computes only its own shards."""
        if self.shard and self.mesh:
            shardings = self.get_shardings(jax.eval_shape(function, argument), self.mesh)
            function = jax.jit(function, out_shardings=shardings)
        return function(argument)

    def copy_state(self, state: TrainState, mesh: Mesh | None) -> TrainState:
        """Return a copy of `state` on `mesh`, or an uncommitted one, as a new state is."""

        def copy_to_default_device(leaf: Any) -> Any:
            is_on_mesh = isinstance(getattr(leaf, "sharding", None), NamedSharding) and not is_prng_key(leaf)
            return to_device(distributed.gather_to_host(leaf) if is_on_mesh else leaf)

        arguments = (
            (to_device, state, self.get_shardings(state, mesh)) if mesh else (copy_to_default_device, state)
        )
        copied: TrainState = jax.tree.map(*arguments)
        return copied

    def transfer_state(self, state: TrainState) -> TrainState:
        """Return `state`, with a copy in place of each leaf that lacks its expected sharding."""

        def transfer_leaf(leaf: Any, sharding: NamedSharding) -> Any:
            if isinstance(leaf, jax.core.Tracer):
                return leaf
            has_expected_sharding = isinstance(leaf, jax.Array) and leaf.sharding.is_equivalent_to(
                sharding, leaf.ndim
            )
            return leaf if has_expected_sharding else to_device(leaf, sharding)

        if self.mesh:
            state = jax.tree.map(transfer_leaf, state, self.get_shardings(state, self.mesh))
        return state


def get_process_slice(batch_size: int) -> slice:
    """Return this process's rows of a batch."""
    row_count = batch_size // jax.process_count()
    return slice(jax.process_index() * row_count, (jax.process_index() + 1) * row_count)


def create_global_block(local_block: PyTree, mesh: Mesh | None) -> PyTree:
    """Join the processes' `[batches, rows, ...]` arrays along the rows, and shard those over `mesh`."""
    if not mesh:
        return jax.device_put(local_block)
    # Rows that do not divide among the devices, such as a loader's last, are replicated.
    row_count = jax.tree.leaves(local_block)[0].shape[1]
    is_divisible = row_count % len(mesh.local_devices) == 0
    sharding = NamedSharding(mesh, PartitionSpec(None, *BATCH_SPEC) if is_divisible else PartitionSpec())
    if distributed.is_single_process():
        return jax.device_put(local_block, sharding)
    if not is_divisible:
        raise TensortreeError(
            f"a batch of {row_count} rows is not divisible by this process's {len(mesh.local_devices)} "
            "devices; drop the loader's last batch"
        )
    return jax.make_array_from_process_local_data(sharding, local_block)


@contextlib.contextmanager
def translate_oom_errors() -> Iterator[None]:
    """Replace XLA's out-of-memory error by one that lists the options that save memory."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
            raise
        raise TensortreeError(
            f"the device ran out of memory ({str(error).splitlines()[0][:200]}). Try a smaller batch_size; "
            "accumulate, which splits each batch into microbatches; remat on a Repeat or Transformer, which "
            "recomputes activations; precision bfloat16; or, on several devices, shard."
        ) from None


def _create_mesh(devices: Sequence[jax.Device]) -> Mesh:
    return Mesh(np.array(devices), tuple(BATCH_SPEC))


def _select_sharded_axes(params: PyTree, shard: ShardOption, device_count: int) -> dict[str, int | None]:
    """Return the axis to shard, by each parameter's path."""
    leaves = {path: leaf for path, leaf in flatten(params).items() if leaf is not None}
    rules = shard if isinstance(shard, Mapping) else {"*": True}
    for glob in rules:
        match_paths(glob, list(leaves))
    axes: dict[str, int | None] = {}
    for path, leaf in leaves.items():
        rule, shape = next((rules[glob] for glob in rules if fnmatchcase(path, glob)), False), np.shape(leaf)
        divisible_axes = [axis for axis, size in enumerate(shape) if size % device_count == 0]
        if isinstance(rule, bool):
            should_shard = rule and math.prod(shape) >= MIN_SHARDED_SIZE
            axes[path] = max(divisible_axes, key=shape.__getitem__, default=None) if should_shard else None
        elif rule in divisible_axes or rule in [axis - len(shape) for axis in divisible_axes]:
            axes[path] = rule % len(shape)
        else:
            raise TensortreeError(
                f"shard: axis {rule!r} of {path}, {describe_leaf(leaf)}, "
                f"is not divisible by devices={device_count}"
            )
    return axes
