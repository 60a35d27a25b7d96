"""Array operations that JAX lacks as a single call, and their tuned kernels."""

from tensortree.ops.convolution import conv, conv_transpose
from tensortree.ops.elementwise import hard_sigmoid, normalize
from tensortree.ops.matrices import gemm
from tensortree.ops.pooling import avg_pool, max_pool, upsample
from tensortree.ops.random import dropout
from tensortree.ops.recurrence import gru, lstm, rnn
from tensortree.ops.scaled_attention import attention

__all__ = [
    "attention",
    "avg_pool",
    "conv",
    "conv_transpose",
    "dropout",
    "gemm",
    "gru",
    "hard_sigmoid",
    "lstm",
    "max_pool",
    "normalize",
    "rnn",
    "upsample",
]
