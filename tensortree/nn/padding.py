"""Moving left padding to the right, for layers whose outputs depend on a sequence's offset."""

import dataclasses

import jax
import jax.numpy as jnp

from tensortree.nn.context import ApplyContext
from tensortree.tree.leaves import PyTree


class PaddingAligner:
    """Rotates the leading padding of a container's first `[batch, time, features]` input to the end."""

    def __init__(self, context: ApplyContext, enabled: bool) -> None:
        self.context, self.enabled = context, enabled and context.segment_ids is None
        self.offsets: jax.Array | None = None

    def align_input(self, x: PyTree) -> PyTree:
        """Return `x` right-padded and update `context` to match. Only the first sequence is rotated."""
        mask, positions = self.context.mask, self.context.positions
        if not self.enabled or mask is None or getattr(x, "ndim", 0) != 3 or mask.shape != x.shape[:2]:
            return x
        if not jnp.issubdtype(x.dtype, jnp.floating):  # the trainer recognizes ids by their identity
            return x
        self.enabled, self.offsets = False, jnp.argmax(mask != 0, 1)
        x, mask, positions = _rotate_rows((x, mask, positions), self.offsets)
        self.context = dataclasses.replace(self.context, mask=mask, positions=positions)
        return x

    def restore_output(self, y: PyTree) -> PyTree | None:
        """Return `y` with the original padding, or None if its axes cannot be mapped back to the input's."""
        if self.offsets is None or self.context.mask is None:
            return y
        shape, mask_shape = tuple(getattr(y, "shape", ())), self.context.mask.shape
        if len(shape) == 3 and shape[:2] == mask_shape:
            return _rotate_rows(y, -self.offsets)
        # A mask with the shape of the outputs weights each output, and does not mark padding.
        return y if len(shape) == 2 and shape != mask_shape else None


def _rotate_rows(tree: PyTree, offsets: jax.Array) -> PyTree:
    return jax.tree.map(lambda rows: jax.vmap(lambda row, n: jnp.roll(row, -n, 0))(rows, offsets), tree)
