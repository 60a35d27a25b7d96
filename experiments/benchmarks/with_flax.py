"""The workloads in Flax (linen) and optax, as one jitted step with donated state."""

import functools
import sys

import jax
import jax.numpy as jnp
import measurement
import numpy as np
import optax
import workloads
from flax import linen as nn

OPTIMIZERS = {
    "const_step": optax.sgd,
    "momentum": functools.partial(optax.sgd, momentum=0.9),
    "adagrad": functools.partial(optax.adagrad, initial_accumulator_value=0, eps=1e-20),
    "rmsprop": functools.partial(optax.rmsprop, decay=0.99, eps_in_sqrt=False),
    "adam": optax.adam,
}


def apply_layers(layer_specs, x, train):
    for spec in layer_specs:
        x = build_layer(spec, train)(x)
    return x


def build_layer(spec, train):
    kernel_shape = (spec.kernel_size,) * 2
    return {
        "dense": lambda: nn.Dense(spec.size, spec.bias),
        "conv": lambda: nn.Conv(
            spec.size,
            kernel_shape,
            spec.stride,
            spec.kernel_size // 2,
            feature_group_count=spec.groups,
            use_bias=spec.bias,
        ),
        "norm": lambda: nn.BatchNorm(not train, momentum=0.9),
        "relu": lambda: nn.relu,
        "pool": lambda: lambda x: nn.max_pool(x, (2, 2), (2, 2)),
        "dropout": lambda: nn.Dropout(spec.size, deterministic=not train),
        "flatten": lambda: lambda x: x.reshape(len(x), -1),
        "mean": lambda: lambda x: x.mean((1, 2)),
        "embedding": lambda: nn.Embed(spec.row_count, spec.size),
        "residual": lambda: (
            lambda x: apply_layers(spec.body, x, train) + apply_layers(spec.shortcut, x, train)
        ),
        "repeat": lambda: lambda x: apply_layers(spec.body * spec.size, x, train),
    }[spec.kind]()


class Model(nn.Module):
    workload: workloads.SequentialWorkload | workloads.LanguageWorkload
    decode: bool = False

    @nn.compact
    def __call__(self, x, train=False):
        workload = self.workload
        if isinstance(workload, workloads.SequentialWorkload):
            return apply_layers(workload.layer_specs, x, train)
        if workload.kind != "transformer":
            x = nn.Embed(workload.vocabulary_size, workload.embedding_size)(x)
            for index in range(workload.layer_count):
                cell = (nn.OptimizedLSTMCell if workload.kind == "lstm" else nn.GRUCell)(workload.width)
                if self.decode:
                    carry = self.variable(
                        "cache", f"carry{index}", cell.initialize_carry, jax.random.key(0), (1, 1, 1)
                    )
                    carry.value, x = cell(carry.value, x)
                else:
                    x = nn.RNN(cell)(x)
            return nn.Dense(workload.vocabulary_size)(x)
        causal_mask, positions = nn.make_causal_mask(x), jnp.arange(x.shape[1])
        if self.decode and not self.is_initializing():
            causal_mask = None
            positions = self.variables["cache"]["MultiHeadDotProductAttention_0"]["cache_index"]
        x = nn.Embed(workload.vocabulary_size, workload.width)(x)
        x += nn.Embed(workload.context_length, workload.width)(positions)
        for _ in range(workload.layer_count):
            x += nn.MultiHeadDotProductAttention(workload.head_count, decode=self.decode)(
                nn.LayerNorm(1e-5)(x), mask=causal_mask
            )
            hidden = nn.gelu(nn.Dense(4 * workload.width)(nn.LayerNorm(1e-5)(x)), approximate=False)
            x += nn.Dense(workload.width)(hidden)
        return nn.Dense(workload.vocabulary_size)(nn.LayerNorm(1e-5)(x))


def compute_loss(apply, params, model_state, key, x, y):
    logits, model_state = apply(
        {"params": params, **model_state}, x, True, mutable=list(model_state), rngs={"dropout": key}
    )
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), model_state


def build_model(workload, x):
    """Return the apply function, the parameters and the non-parameter variables."""
    if getattr(workload, "is_plain_tree", False):
        function, params = workloads.build_plain_tree(workload)
        return (
            lambda variables, x, *_, **__: (function(variables["params"], x), {}),
            jax.device_put(params),
            {},
        )
    is_deep = isinstance(workload, workloads.SequentialWorkload) and workload.layer_specs[0].kind == "repeat"
    model = Model(workload)
    init = model.init if is_deep else jax.jit(model.init)  # eager init is faster for a deep model
    model_state = init(jax.random.key(0), x[:1])
    params = model_state.pop("params")
    return (
        model.apply,
        jax.tree.map(lambda leaf: leaf * workloads.DEEP_INIT_SCALE, params) if is_deep else params,
        model_state,
    )


def make_trainer(workload, x, y):
    apply, params, model_state = build_model(workload, x)
    optimizer = OPTIMIZERS[workload.optimizer_name](workloads.LEARNING_RATE)
    state, key = (params, model_state, optimizer.init(params), jnp.int32(0)), jax.random.key(1)

    @functools.partial(jax.jit, donate_argnums=0)
    def train_step(state, x, y):
        params, model_state, opt_state, step_count = state
        compute_loss_and_grads = jax.value_and_grad(compute_loss, argnums=1, has_aux=True)
        (loss, model_state), grads = compute_loss_and_grads(
            apply, params, model_state, jax.random.fold_in(key, step_count), x, y
        )
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), model_state, opt_state, step_count + 1), loss

    def train(steps):
        nonlocal state
        for indices in measurement.sample_batch_indices(len(x), workload.batch_size, steps):
            state, loss = train_step(state, x[indices], y[indices])
        jax.block_until_ready((state, loss))

    forward = jax.jit(lambda params, model_state, x: apply({"params": params, **model_state}, x))
    return train, lambda x, batch_size: np.concatenate(
        [forward(*state[:2], x[start : start + batch_size]) for start in range(0, len(x), batch_size)]
    )


def make_sampler(workload):
    """Return a sampler with one jitted call per token. It resets a full transformer cache."""
    model = Model(workload, decode=True)
    example = jnp.zeros((1, workload.context_length if workload.kind == "transformer" else 1), int)
    variables = jax.jit(model.init)(jax.random.key(0), example)

    @jax.jit
    def decode_step(params, cache, ids, key):
        logits, new_variables = model.apply({"params": params, "cache": cache}, ids, mutable=["cache"])
        key, sample_key = jax.random.split(key)
        return new_variables["cache"], jax.random.categorical(sample_key, logits), key

    def sample(length):
        ids, key = [example[:, :1]], jax.random.key(0)
        for position in range(length):
            if position == 0 or (workload.kind == "transformer" and position % workload.context_length == 0):
                cache = variables["cache"]
            cache, next_ids, key = decode_step(variables["params"], cache, ids[-1], key)
            ids.append(next_ids)
        return np.concatenate(ids, 1)

    return sample


if __name__ == "__main__":
    measurement.main(sys.modules[__name__])
