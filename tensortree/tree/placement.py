"""Transfers between host (NumPy) and device (JAX) that never alias memory or overflow silently."""

from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from tensortree.distributed import (
    find_cpu_device,
    gather_to_host,
    get_global_sharding,
    is_sharded,
    put_on_devices,
)
from tensortree.errors import TensortreeError
from tensortree.tree.conversion import convert_tensors
from tensortree.tree.leaves import PyTree, has_data, is_prng_key
from tensortree.tree.paths import map_with_path


def to_device(tree: PyTree, device: jax.Device | Sharding | None = None) -> PyTree:
    """Copy every leaf of `tree` to `device`, a JAX device or sharding; None means JAX's default.

    With JAX's 64-bit mode off, float64 rounds to float32, and a value too large for 32 bits is an error.
    """

    def transfer_leaf(path: str, leaf: Any) -> Any:
        if isinstance(leaf, jax.Array):
            # When the device set changes, device_put may alias a buffer or need a cross-host transfer.
            changes_devices = (
                isinstance(device, NamedSharding) and leaf.sharding.device_set != device.device_set
            )
            if not changes_devices or is_prng_key(leaf):
                return jax.device_put(leaf, device or get_global_sharding(leaf), may_alias=False)
            leaf = gather_to_host(leaf)
        # On a CPU, device_put may alias the NumPy buffer, so it receives a copy.
        return put_on_devices(canonicalize_array(path, leaf, copy=True), device) if has_data(leaf) else leaf

    return map_with_path(transfer_leaf, convert_tensors(tree))


def to_host(tree: PyTree) -> PyTree:
    """Copy `tree` to writable NumPy arrays. Typed PRNG keys move to the CPU device, if JAX has one."""

    def transfer_leaf(leaf: Any) -> Any:
        if is_prng_key(leaf):
            return jax.device_put(leaf, find_cpu_device() or get_global_sharding(leaf), may_alias=False)
        return np.array(gather_to_host(leaf), copy=True) if has_data(leaf) else leaf

    for leaf in jax.tree.leaves(tree):
        # A CPU needs no transfer, and in JAX 0.11 this call would prevent donation of the leaf.
        if (
            isinstance(leaf, jax.Array)
            and not is_sharded(leaf)
            and next(iter(leaf.devices())).platform != "cpu"
        ):
            leaf.copy_to_host_async()
    return jax.tree.map(transfer_leaf, convert_tensors(tree))


def canonicalize_array(path: str, leaf: object, copy: bool = False) -> np.ndarray:
    """Cast a host leaf to its canonical JAX dtype, and raise `TensortreeError` if a value overflows."""
    array = np.asarray(leaf)
    if array.dtype.kind in "OUSMm":
        raise TensortreeError(
            f"{path or 'the array'}: expected numbers that fit 64 bits, found {array.dtype}"
        )
    dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    with np.errstate(over="ignore"):
        canonical = array.astype(dtype, copy=copy)
    if dtype.itemsize < array.dtype.itemsize:
        overflowed = canonical != array if dtype.kind in "iu" else np.isinf(canonical) & np.isfinite(array)
        if overflowed.any():
            raise TensortreeError(
                f"{path or 'the array'}: {array[overflowed][0]} does not fit {dtype}. "
                "Rescale it, or enable 64-bit mode with JAX_ENABLE_X64=1."
            )
    return canonical
