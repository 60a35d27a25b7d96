"""The workloads in tensortree, through `Trainer.fit` after `configure`."""

import sys

import jax
import measurement
import numpy as np
import workloads

import tensortree as tt
from tensortree import nn, optim


def build_layer(spec):
    def build_layers(layer_specs):
        return list(map(build_layer, layer_specs))

    return {
        "dense": lambda: nn.Dense(spec.size, bias=spec.bias),
        "conv": lambda: nn.Conv(
            spec.size,
            spec.kernel_size,
            strides=spec.stride,
            padding=spec.kernel_size // 2,
            groups=spec.groups,
            bias=spec.bias,
        ),
        "norm": nn.BatchNorm,
        "relu": lambda: nn.Activation("relu"),
        "pool": lambda: nn.MaxPool(2),
        "dropout": lambda: nn.Dropout(spec.size),
        "flatten": nn.Flatten,
        "mean": nn.GlobalAvgPool,
        "embedding": lambda: nn.Embedding(spec.row_count, spec.size),
        "residual": lambda: nn.Residual(
            *build_layers(spec.body),
            shortcut=nn.Sequential(*build_layers(spec.shortcut)) if spec.shortcut else None,
        ),
        "repeat": lambda: nn.Repeat(nn.Sequential(*build_layers(spec.body)), spec.size),
    }[spec.kind]()


def build_model(workload):
    if isinstance(workload, workloads.SequentialWorkload):
        return (
            nn.from_function(*workloads.build_plain_tree(workload))
            if workload.is_plain_tree
            else nn.Sequential(*map(build_layer, workload.layer_specs))
        )
    if workload.kind == "transformer":
        return nn.transformer(
            workload.vocabulary_size,
            workload.vocabulary_size,
            workload.width,
            workload.layer_count,
            workload.head_count,
        )
    return getattr(nn, workload.kind)(
        workload.vocabulary_size,
        workload.vocabulary_size,
        workload.embedding_size,
        workload.width,
        workload.layer_count,
    )


def make_trainer(workload, x, y):
    precision = "bfloat16" if measurement.has_option("bfloat16") else None
    optimizer = getattr(optim, workload.optimizer_name)(workloads.LEARNING_RATE)
    options = {"devices": get_device_count(), "deterministic": not measurement.has_option("nondeterministic")}
    trainer = tt.Trainer(build_model(workload), "cross_entropy", optimizer, precision=precision, **options)
    state = trainer.init(x[:1])
    if (
        isinstance(workload, workloads.SequentialWorkload)
        and workload.layer_specs[0].kind == "repeat"
        and not workload.is_plain_tree
    ):
        state = state.replace(
            params=jax.tree.map(lambda leaf: workloads.DEEP_INIT_SCALE * np.asarray(leaf), state.params)
        )

    def train(steps):
        nonlocal state
        state, history = trainer.fit(
            state, (x, y), batch_size=workload.batch_size, steps=steps, log_every=2**30, progress=False
        )
        assert "skipped" not in history[-1], "a skipped step would invalidate the timing"

    return train, lambda x, batch_size: trainer.predict(state, x, batch_size=batch_size)


def get_device_count():
    """Return 1 on a GPU, because the peers use one device, and None on a CPU."""
    return None if jax.default_backend() == "cpu" else 1


def make_sampler(workload):
    model = build_model(workload)
    state = tt.Trainer(model, "cross_entropy").init(workload.generate_data(1)[0])
    prompt = np.zeros((1, 1), int)
    context = workload.context_length if workload.kind == "transformer" else None
    return lambda length: nn.generate(model, state.params, state.model_state, prompt, length, context=context)


if __name__ == "__main__":
    tt.configure()
    measurement.main(sys.modules[__name__])
