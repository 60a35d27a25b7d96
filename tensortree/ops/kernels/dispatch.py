"""The table of tuned kernels. Each has the signature and the results of the reference kernel it replaces."""

from collections.abc import Callable
from typing import NamedTuple

from tensortree.backend import get_backend
from tensortree.ops.kernels import batch_norm, pooling, reference
from tensortree.ops.kernels.cpu import attention as cpu_attention
from tensortree.ops.kernels.cpu import convolution as cpu_convolution
from tensortree.ops.kernels.cpu import matmul as cpu_matmul
from tensortree.ops.kernels.cpu import recurrence as cpu_recurrence
from tensortree.ops.kernels.cuda import attention as cuda_attention
from tensortree.ops.kernels.cuda import convolution as cuda_convolution
from tensortree.ops.kernels.cuda import embedding as cuda_embedding
from tensortree.ops.kernels.cuda import matmul as cuda_matmul
from tensortree.ops.kernels.cuda import normalization as cuda_normalization
from tensortree.ops.kernels.cuda import recurrence as cuda_recurrence
from tensortree.tree.leaves import PyTree


class Kernel(NamedTuple):
    compute: Callable[..., PyTree]
    supports_inputs: Callable[..., bool] = lambda *_: True


KERNELS: dict[str, dict[Callable[..., PyTree], Kernel]] = {
    "reference": {},
    "cpu": {
        reference.attend: Kernel(cpu_attention.attend),
        reference.convolve: Kernel(cpu_convolution.convolve),
        reference.matmul: Kernel(cpu_matmul.tensortree_matmul, cpu_matmul.supports_inputs),
        reference.max_pool: Kernel(pooling.max_pool, pooling.supports_inputs),
        reference.normalize_batch: Kernel(batch_norm.normalize_batch),
        reference.run_recurrences: Kernel(cpu_recurrence.run_recurrences),
        reference.sum_pool: Kernel(pooling.sum_pool, pooling.supports_inputs),
    },
    "cuda": {
        reference.attend: Kernel(cuda_attention.attend, cuda_attention.supports_inputs),
        reference.compute_log_normalizer: Kernel(cuda_normalization.compute_log_normalizer),
        reference.convolve: Kernel(cuda_convolution.convolve),
        reference.gather_rows: Kernel(cuda_embedding.gather_rows, cuda_embedding.supports_inputs),
        reference.matmul: Kernel(cuda_matmul.matmul, cuda_matmul.supports_inputs),
        reference.max_pool: Kernel(pooling.max_pool, pooling.supports_inputs),
        reference.normalize_batch: Kernel(cuda_normalization.normalize_batch),
        reference.normalize_layer: Kernel(cuda_normalization.normalize_layer),
        reference.run_recurrences: Kernel(cuda_recurrence.run_recurrences),
    },
}


def select_kernel[**P, T](reference_kernel: Callable[P, T]) -> Callable[P, T]:
    """Return a function that runs the backend's kernel on supported inputs, else `reference_kernel`."""
    tuned = KERNELS[get_backend().kernels].get(reference_kernel)

    def run_kernel(*args: P.args, **kwargs: P.kwargs) -> T:
        kernel = tuned.compute if tuned and tuned.supports_inputs(*args, **kwargs) else reference_kernel
        return kernel(*args, **kwargs)

    return run_kernel
