"""Selection of kernels, compiler options and loop policy for the target device.

The selection depends on the platform and the shapes, never on a timing, so a resumed run repeats it.
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from platform import machine
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from tensortree.errors import lookup_option

# Not a `type` statement: `get_args` and the config schema read the literal's values.
Kernels = Literal["auto", "reference", "cpu", "cuda"]

MAX_UNROLLED_BLOCKS, MAX_UNROLLED_LARGE_BLOCKS = 12, 48
LARGE_ACTIVATION_SIZE = 2**20
MAX_COORDINATE_COUNT = 4  # under mixed precision, a product over this few features keeps float32 inputs

_active_backend = jax.make_user_context(None)  # part of jit's cache key, unlike a ContextVar
with jax.core.eval_context():
    _EAGER_TRACE_STATE = get_opaque_trace_state()


@dataclass(frozen=True)
class Backend:
    """The kernel set and compilation policy for one platform."""

    platform: str  # "cpu", "cuda", or another JAX platform name
    kernels: str  # "reference", "cpu" or "cuda": each runs on every platform
    compute_capability: float = 0.0  # 0.0 unless the device is an NVIDIA GPU
    deterministic: bool = True
    shards_parameters: bool = False
    mixed_precision: bool = False

    @property
    def is_cpu(self) -> bool:
        return self.platform == "cpu"

    @property
    def needs_static_control_flow(self) -> bool:
        """Whether to avoid `cond` and dynamic `while`, whose predicates synchronize a GPU with the host."""
        return "cuda" in (self.platform, self.kernels)

    @property
    def recomputes_transformer_blocks(self) -> bool:
        """Whether to rematerialize norms, activations and attention weights, which is faster on a CPU."""
        return self.kernels == "cpu"

    @property
    def fuses_recurrent_layers(self) -> bool:
        return self.kernels == "cuda"

    def get_product_dtype(self, x: jax.Array, *kernels: jax.Array) -> np.dtype:
        """Return the dtype of a product's operands. Under mixed precision, half-precision kernels set it."""
        kernel_dtype = jnp.result_type(*kernels, float)
        is_cast_down = self.mixed_precision and kernel_dtype.itemsize == 2 and not jnp.iscomplexobj(x)
        return kernel_dtype if is_cast_down else jnp.result_type(x, kernel_dtype)

    def should_unroll_blocks(self, block_count: int, activation_size: int) -> bool:
        """Return whether to unroll `block_count` repeated blocks instead of scanning over them.

        A scan copies every saved activation into a stack, but its compilation time is independent of depth,
        and it gathers sharded parameters one block at a time.
        """
        limit = MAX_UNROLLED_LARGE_BLOCKS if activation_size >= LARGE_ACTIVATION_SIZE else MAX_UNROLLED_BLOCKS
        return self.kernels == "cuda" and not self.shards_parameters and block_count <= limit

    @property
    def logit_chunk_bytes(self) -> int:
        """The size of one chunk of logits in a fused head. Each chunk reads the weight matrix once."""
        return 2**25 if self.is_cpu else 2**29

    @property
    def class_alignment(self) -> int:
        """The multiple to which a fused head pads its class count, as cuBLAS's fast kernels require."""
        return 128 if self.kernels == "cuda" else 1

    def get_compiler_options(self, is_small_model: bool = False) -> dict[str, bool | int | str]:
        """Return XLA's options. `is_small_model` means no convolution, recurrence or attention."""
        options: dict[str, bool | int | str] = {}
        if self.platform == "cuda":
            # This also disables autotuning, which can select different kernels in each process.
            options["xla_gpu_deterministic_ops"] = self.deterministic
            # Triton's GEMM kernels rely on autotuning, whereas cuBLAS uses heuristics.
            options["xla_gpu_enable_triton_gemm"] = not self.deterministic
        if self.is_cpu and machine() == "x86_64":
            options["xla_cpu_prefer_vector_width"] = 512
        if self.is_cpu and is_small_model:
            options["xla_backend_optimization_level"] = 2  # 10% less compilation time, same run time
        elif self.is_cpu:  # each core processes a separate shard, so cache locality matters more
            options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
        return options


@functools.cache
def resolve_backend(
    device: jax.Device, kernels: Kernels = "auto", deterministic: bool = True, shards_parameters: bool = False
) -> Backend:
    """Return the backend for `device`. `kernels="auto"` selects the kernel set of its platform."""
    lookup_option("kernels", kernels, dict.fromkeys(get_args(Kernels)))
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version
    platform = "cuda" if is_cuda else device.platform
    default_kernels = platform if platform in ("cpu", "cuda") else "reference"
    return Backend(
        platform,
        default_kernels if kernels == "auto" else kernels,
        float(device.compute_capability) if is_cuda else 0.0,
        deterministic,
        shards_parameters,
    )


def get_default_device() -> jax.Device:
    default_device = jax.config.values["jax_default_device"]
    return (
        jax.local_devices(backend=default_device)[0]
        if isinstance(default_device, str | None)
        else default_device
    )


def get_backend() -> Backend:
    """Return the backend of the trainer that is tracing, or else that of JAX's default device."""
    return _active_backend.value or resolve_backend(get_default_device())


def use_backend(backend: Backend) -> AbstractContextManager[None]:
    """Return a context manager in which `get_backend` returns `backend`."""
    context: AbstractContextManager[None] = _active_backend(backend)
    return context


def jit_with_options[T](
    function: Callable[..., T], options: dict[str, Any], **jit_arguments: Any
) -> Callable[..., T]:
    """Jit `function` with compiler `options`. Inside a transformation JAX rejects them: omit them there."""
    top_level_function: Callable[..., T] = jax.jit(function, compiler_options=options, **jit_arguments)
    nested_function: Callable[..., T] = jax.jit(function, **jit_arguments)

    def call_jitted(*args: object) -> T:
        return (top_level_function if get_opaque_trace_state() == _EAGER_TRACE_STATE else nested_function)(
            *args
        )

    return call_jitted


def release_free_memory() -> None:
    """Return freed heap memory to the OS: glibc retains hundreds of megabytes after compilation."""
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)
