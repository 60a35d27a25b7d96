"""cuDNN's convolution, with the kernel's gradient in the layout of the parameter."""

import jax

from tensortree.ops.kernels import reference
from tensortree.ops.windows import Window


def convolve(
    x: jax.Array, kernel: jax.Array, bias: jax.Array | None, window: Window, groups: int
) -> jax.Array:
    return reference.convolve(x, _pin_gradient_layout(kernel), bias, window, groups)


@jax.custom_jvp
def _pin_gradient_layout(kernel: jax.Array) -> jax.Array:
    """Return `kernel`. Otherwise XLA updates it in cuDNN's layout and transposes it and its moments."""
    return kernel


_pin_gradient_layout.defjvps(
    lambda tangent, *_: reference.add_barrier(tangent.ravel()).reshape(tangent.shape)
)
