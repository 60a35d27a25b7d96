"""Framework-independent specifications of the benchmark's models and data."""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

OPTIMIZER_NAMES = ["const_step", "momentum", "adagrad", "rmsprop", "adam"]
LEARNING_RATE = 1e-3


class LayerSpec(NamedTuple):
    """A layer specification.

    `kind` is dense, conv, norm, relu, pool, dropout, flatten, mean, embedding, residual or repeat.
    """

    kind: str
    size: float = 0  # the feature count, the dropout rate or the repeat count
    kernel_size: int = 3
    stride: int = 1
    groups: int = 1
    row_count: int = 0  # the number of embedding vectors
    bias: bool = True
    body: tuple = ()
    shortcut: tuple = ()


@dataclass(frozen=True)
class SequentialWorkload:
    """A sequential model on examples of `shape`."""

    batch_size: int
    shape: tuple[int, ...]
    layer_specs: tuple[LayerSpec, ...]
    optimizer_name: str = "adam"
    is_plain_tree: bool = False  # a plain function with separate leaves per block, not stacked ones

    def generate_data(self, row_count):
        rng, first_spec = np.random.default_rng(0), self.layer_specs[0]
        has_id_inputs = first_spec.kind == "embedding"
        x = (
            rng.integers(first_spec.row_count, size=row_count)
            if has_id_inputs
            else rng.random((row_count, *self.shape), np.float32)
        )
        return x, rng.integers(self.layer_specs[-1].size, size=row_count)

    def count_multiplications(self):
        """Count the multiplications in one step: three forward passes, minus the input's gradient."""
        return self.batch_size * (
            3 * _trace_layers(self.layer_specs, self.shape)[1]
            - _trace_layers(self.layer_specs[:1], self.shape)[1]
        )


@dataclass(frozen=True)
class LanguageWorkload:
    """A next-token language model; `kind` is lstm, gru or transformer."""

    batch_size: int
    kind: str
    context_length: int = 64
    width: int = 256
    layer_count: int = 2
    embedding_size: int = 64  # used by recurrent models only
    head_count: int = 4
    vocabulary_size: int = 96
    optimizer_name: str = "adam"

    def generate_data(self, row_count):
        tokens = np.random.default_rng(0).integers(
            self.vocabulary_size, size=(row_count, self.context_length + 1)
        )
        return tokens[:, :-1].copy(), tokens[:, 1:].copy()

    def count_multiplications(self):
        if self.kind == "transformer":
            body_count = self.layer_count * self.width * (12 * self.width + 2 * self.context_length)
        else:
            input_size = self.embedding_size + (2 * self.layer_count - 1) * self.width
            body_count = {"lstm": 4, "gru": 3}[self.kind] * self.width * input_size
        return 3 * self.batch_size * self.context_length * (body_count + self.width * self.vocabulary_size)


def compute_output_shape(spec, shape):
    """Return the shape of one example after the layer `spec`."""
    return _trace_layers([spec], shape)[0]


def _trace_layers(layer_specs, shape):
    """Return the output shape of `layer_specs` and their multiplication count for one example."""
    multiplication_count = 0
    for spec in layer_specs:
        if spec.kind in ("residual", "repeat"):
            _, shortcut_count = _trace_layers(spec.shortcut, shape)
            shape, body_count = _trace_layers(spec.body, shape)
            multiplication_count += body_count * (spec.size or 1) + shortcut_count
        elif spec.kind == "conv":
            input_channels, shape = shape[-1], (*(-(-size // spec.stride) for size in shape[:-1]), spec.size)
            multiplication_count += math.prod(shape) * spec.kernel_size**2 * input_channels // spec.groups
        elif spec.kind in ("dense", "embedding"):
            multiplication_count += math.prod(shape) * spec.size * (spec.kind == "dense")
            shape = (spec.size,)
        elif spec.kind in ("pool", "flatten", "mean"):
            pooled = (*(size // 2 for size in shape[:-1]), shape[-1])
            shape = {"pool": pooled, "flatten": (math.prod(shape),), "mean": shape[-1:]}[spec.kind]
    return shape, multiplication_count


RELU, NORM, HEAD = LayerSpec("relu"), LayerSpec("norm"), LayerSpec("dense", 10)


def _make_mlp_specs(widths, norm=False, dropout=0):
    activation_specs = [*[NORM] * norm, RELU, *[LayerSpec("dropout", dropout)] * bool(dropout)]
    return (
        *(spec for width in widths for spec in (LayerSpec("dense", width, bias=not norm), *activation_specs)),
        HEAD,
    )


def _make_cnn_specs(channels, hidden_size, kernel_size=3, norm=False, dropout=0):
    stages = [
        (
            LayerSpec("conv", channel_count, kernel_size, bias=not norm),
            *[NORM] * norm,
            RELU,
            LayerSpec("pool"),
        )
        for channel_count in channels
    ]
    return (
        *(spec for stage in stages for spec in stage),
        LayerSpec("flatten"),
        *_make_mlp_specs([hidden_size], False, dropout),
    )


def _make_conv_norm_specs(size, kernel_size=3, stride=1, groups=1):
    return LayerSpec("conv", size, kernel_size, stride, groups, bias=False), NORM


def _make_resnet_specs(channels, block_count):
    layer_specs = [*_make_conv_norm_specs(channels[0]), RELU]
    for stage, size in enumerate(channels):
        for block in range(block_count):
            stride = 2 if stage and not block else 1
            body = (*_make_conv_norm_specs(size, 3, stride), RELU, *_make_conv_norm_specs(size))
            layer_specs += [
                LayerSpec("residual", body=body, shortcut=_make_conv_norm_specs(size, 1, 2) * (stride - 1)),
                RELU,
            ]
    return (*layer_specs, LayerSpec("mean"), HEAD)


def _make_separable_specs(channels):
    layer_specs = [*_make_conv_norm_specs(channels[0]), RELU]
    for index, (size, output_size) in enumerate(itertools.pairwise(channels)):
        layer_specs += [
            *_make_conv_norm_specs(size, 3, 1 + index % 2, size),
            RELU,
            *_make_conv_norm_specs(output_size, 1),
            RELU,
        ]
    return (*layer_specs, LayerSpec("mean"), HEAD)


_RESIDUAL_BLOCK_SPECS = (
    LayerSpec("repeat", 500, body=(LayerSpec("residual", body=(RELU, LayerSpec("dense", 16))),)),
    HEAD,
)
_EMBEDDING_SPECS = (LayerSpec("embedding", 64, row_count=1_000_000), HEAD)

MAIN_WORKLOADS = {
    "mlp": SequentialWorkload(128, (784,), _make_mlp_specs([256, 256])),
    "cnn": SequentialWorkload(128, (28, 28, 1), _make_cnn_specs([32, 64], 128)),
    "lstm": LanguageWorkload(32, "lstm"),
    "gru": LanguageWorkload(32, "gru"),
    "transformer": LanguageWorkload(32, "transformer", width=128, layer_count=4),
}
TREE_WORKLOADS = {
    "blocks": SequentialWorkload(32, (16,), _RESIDUAL_BLOCK_SPECS),
    **{
        f"leaves-{optimizer_name}": SequentialWorkload(
            32, (16,), _RESIDUAL_BLOCK_SPECS, optimizer_name, is_plain_tree=True
        )
        for optimizer_name in OPTIMIZER_NAMES
    },
    **{
        f"embedding-{optimizer_name}": SequentialWorkload(512, (), _EMBEDDING_SPECS, optimizer_name)
        for optimizer_name in ("const_step", "adagrad")
    },
}
WIDE_WORKLOADS = {
    "mlp-tiny": SequentialWorkload(1, (20,), _make_mlp_specs([33, 17])),
    "mlp-large": SequentialWorkload(512, (1024,), _make_mlp_specs([1024, 1024, 1024])),
    "mlp-norm": SequentialWorkload(64, (101,), _make_mlp_specs([301, 203], norm=True, dropout=0.2)),
    "cnn-tiny": SequentialWorkload(1, (16, 16, 3), _make_cnn_specs([7, 13], 21)),
    "cnn-large": SequentialWorkload(32, (64, 64, 3), _make_cnn_specs([32, 64, 128], 256, kernel_size=5)),
    "cnn-norm": SequentialWorkload(512, (20, 20, 3), _make_cnn_specs([24, 48], 100, norm=True, dropout=0.2)),
    "resnet": SequentialWorkload(32, (32, 32, 3), _make_resnet_specs([16, 32, 64], 2)),
    "separable": SequentialWorkload(32, (32, 32, 3), _make_separable_specs([32, 64, 128, 128])),
    "lstm-tiny": LanguageWorkload(1, "lstm", 30, 33, 1, 17),
    "lstm-long": LanguageWorkload(8, "lstm", 512, 128, 1),
    "lstm-large": LanguageWorkload(512, "lstm", 16, 384, 1),
    "gru-tiny": LanguageWorkload(1, "gru", 30, 33, 1, 17),
    "gru-long": LanguageWorkload(8, "gru", 512, 128, 1),
    "gru-large": LanguageWorkload(512, "gru", 16, 384, 1),
    "transformer-tiny": LanguageWorkload(1, "transformer", 19, 30, 2, head_count=3),
    "transformer-long": LanguageWorkload(2, "transformer", 1024, 128, 2),
    "transformer-large": LanguageWorkload(8, "transformer", 128, 384, 3, head_count=6, vocabulary_size=5000),
}
GPU_WORKLOADS = {
    "gpt2-small": LanguageWorkload(8, "transformer", 1024, 768, 12, head_count=12, vocabulary_size=50_257),
    "lstm-ptb": LanguageWorkload(64, "lstm", 256, 512, 2, embedding_size=512),
    "resnet18": SequentialWorkload(256, (32, 32, 3), _make_resnet_specs([64, 128, 256, 512], 2)),
}
ALL_WORKLOADS = MAIN_WORKLOADS | TREE_WORKLOADS | WIDE_WORKLOADS | GPU_WORKLOADS
SWEEP_WORKLOAD = SequentialWorkload(32, (64,), _make_mlp_specs([64, 64], dropout=0.1))  # as in sweep.yaml
DEEP_INIT_SCALE = 0.05  # scales the initial weights of the 500 blocks, which would otherwise overflow


def build_plain_tree(workload):
    """Return the 500-block model as a JAX function and a tree of 1,002 leaves."""
    import jax  # lazy, so that the PyTorch process does not import JAX

    rng, (width,) = np.random.default_rng(0), workload.shape

    def init_dense(size):
        kernel = rng.normal(0, DEEP_INIT_SCALE / width**0.5, (width, size))
        return {"kernel": np.float32(kernel), "bias": np.zeros(size, np.float32)}

    def apply(params, x):
        for block in params["blocks"]:
            x = x + (jax.nn.relu(x) @ block["kernel"] + block["bias"])
        return x @ params["head"]["kernel"] + params["head"]["bias"]

    return apply, {
        "blocks": [init_dense(width) for _ in range(workload.layer_specs[0].size)],
        "head": init_dense(workload.layer_specs[-1].size),
    }
