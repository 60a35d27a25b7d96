"""The geometry of a sliding window over the spatial axes of `[batch, *space, channels]`."""

import itertools
import numbers
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np

from tensortree.errors import TensortreeError
from tensortree.tree.leaves import PyTree

Sizes = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]
PaddingPairs = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Window:
    """Each field has one entry for each axis. `input_dilation` n inserts n − 1 zeros between inputs."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: PaddingPairs
    input_dilation: tuple[int, ...]

    @property
    def dilated_shape(self) -> tuple[int, ...]:
        return tuple((size - 1) * rate + 1 for size, rate in zip(self.shape, self.dilation, strict=True))

    def get_padded_shape(self, spatial_shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(
            (n - 1) * s + 1 + sum(pair)
            for n, s, pair in zip(spatial_shape, self.input_dilation, self.padding, strict=True)
        )

    def get_output_shape(self, spatial_shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(
            (n - r) // s + 1
            for n, r, s in zip(
                self.get_padded_shape(spatial_shape), self.dilated_shape, self.strides, strict=True
            )
        )

    def pad(self, x: jax.Array, fill_value: float = 0) -> jax.Array:
        widths = [
            (*pair, input_dilation - 1)
            for pair, input_dilation in zip(self.padding, self.input_dilation, strict=True)
        ]
        return jax.lax.pad(x, np.array(fill_value, x.dtype), [(0, 0, 0), *widths, (0, 0, 0)])

    def slice_shifted_inputs(self, x: jax.Array, fill_value: float = 0) -> list[jax.Array]:
        """Return, for each window offset in row-major order, the input at every output position."""
        padded, outputs = self.pad(x, fill_value), np.array(self.get_output_shape(x.shape[1:-1]))
        slices = []
        for offset in itertools.product(*map(range, self.shape)):
            start = np.multiply(offset, self.dilation)
            stop = start + (outputs - 1) * self.strides + 1
            slices.append(
                jax.lax.slice(padded, (0, *start, 0), (x.shape[0], *stop, x.shape[-1]), (1, *self.strides, 1))
            )
        return slices


def build_window(
    operation: str, x: jax.Array, shape: Sizes, strides: Sizes, padding: Padding, dilation: Sizes = 1
) -> Window:
    """Validate the arguments and return their window. "same" gives ⌈size / stride⌉ outputs."""
    spatial_shape = get_spatial_shape(operation, x)
    sizes = [
        expand_per_axis(operation, name, value, x)
        for name, value in [("window", shape), ("strides", strides), ("dilation", dilation)]
    ]
    dilated_shape = (np.array(sizes[0]) - 1) * sizes[2] + 1
    same_totals = np.maximum(
        (-(-np.array(spatial_shape) // sizes[1]) - 1) * sizes[1] + dilated_shape - spatial_shape, 0
    )
    pairs = resolve_padding(operation, padding, same_totals.tolist(), x)
    return Window(sizes[0], sizes[1], sizes[2], pairs, (1,) * len(spatial_shape))


def flip_kernel(kernel: jax.Array) -> jax.Array:
    return jax.numpy.flip(kernel, range(kernel.ndim - 2))


def require_outputs(operation: str, x: jax.Array, window: Window) -> None:
    if min(window.get_output_shape(x.shape[1:-1])) < 1:
        raise TensortreeError(
            f"{operation}: a window of shape {window.shape} (dilated to {window.dilated_shape}) does not fit "
            f"an input of shape {x.shape} with padding {window.padding}"
        )


def get_spatial_shape(operation: str, x: jax.Array) -> tuple[int, ...]:
    if not 3 <= x.ndim <= 5:
        raise TensortreeError(
            f"{operation}: expected [batch, 1 to 3 spatial axes, channels], found shape {x.shape}"
        )
    return x.shape[1:-1]


def expand_per_axis(operation: str, name: str, value: PyTree, x: jax.Array) -> tuple[int, ...]:
    values = tuple(value) if np.ndim(value) else (value,) * (x.ndim - 2)
    if len(values) != x.ndim - 2 or not all(isinstance(n, numbers.Integral) and int(n) > 0 for n in values):
        raise TensortreeError(
            f"{operation}: {name}={value} is invalid for an input of shape {x.shape}: "
            f"expected a positive integer, or {x.ndim - 2} of them"
        )
    return tuple(map(int, values))


def resolve_padding(operation: str, padding: Padding, same_totals: list[int], x: jax.Array) -> PaddingPairs:
    """Return `(before, after)` for each axis. "same" splits `same_totals`, with the odd element after."""
    if isinstance(padding, str) and padding.lower() in ("same", "valid"):
        totals = same_totals if padding.lower() == "same" else [0] * len(same_totals)
        return tuple((max(total, 0) // 2, total - max(total, 0) // 2) for total in totals)
    entries: Sequence[PyTree] = padding if isinstance(padding, list | tuple) else [padding] * len(same_totals)
    if len(same_totals) == 1 and len(entries) == 2:  # a bare (before, after) pair for a single axis
        entries = [entries]
    pairs = [tuple(entry) if isinstance(entry, list | tuple) else (entry, entry) for entry in entries]
    if len(pairs) != len(same_totals) or any(
        len(pair) != 2 or np.array(pair).dtype.kind != "i" for pair in pairs
    ):
        raise TensortreeError(
            f"{operation}: padding={padding!r} is invalid for an input of shape {x.shape}: "
            f'expected "same", "valid", an integer, or {len(same_totals)} (before, after) pairs'
        )
    return tuple((int(before), int(after)) for before, after in pairs)
