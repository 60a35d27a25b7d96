"""Test that, with tensortree's weights, each peer's model computes the same loss and gradients."""

import os

import jax
import numpy as np
import pytest
import torch
import with_tensortree
import with_torch
import workloads
from helpers import assert_close

import tensortree as tt

os.environ["KERAS_BACKEND"] = "jax"
BLOCK_LAYER_PATHS = [
    "attention/norm",
    "attention/heads/qkv",
    "attention/heads/out",
    "feed_forward/norm",
    "feed_forward/mlp/up",
    "feed_forward/mlp/down",
]


def compute_reference(workload):
    """Return a batch, the loss, and the weights and gradients as lists of layers from input to output."""
    x, y = workload.generate_data(3)
    trainer = tt.Trainer(with_tensortree.build_model(workload), "cross_entropy")
    state = trainer.init(x)
    loss, grads, _ = trainer.grad(state, (x, y))

    def split_layers(tree):
        flat = tt.tree.flatten(tt.tree.to_host(tree))

        def get_layer(prefix, index=()):
            return {
                path.rpartition("/")[2]: leaf[index]
                for path, leaf in flat.items()
                if path.startswith(f"{prefix}/")
            }

        if get_model_kind(workload) == "transformer":
            blocks = [
                get_layer(f"blocks/{name}", block_index)
                for block_index in range(workload.layer_count)
                for name in BLOCK_LAYER_PATHS
            ]
            return [
                get_layer("embedding"),
                get_layer("positions"),
                *blocks,
                get_layer("norm"),
                get_layer("head"),
            ]
        names = dict.fromkeys(path.rpartition("/")[0] for path in tt.tree.paths(tree))
        return list(map(get_layer, sorted(names, key=lambda name: name == "head")))

    return x, y, loss, split_layers(state.params), split_layers(grads)


def get_weight(layer):
    return next(layer[name] for name in ("kernel", "scale", "table") if name in layer)


def get_model_kind(workload):
    return getattr(workload, "kind", "sequential")


def parametrize_workloads(*names):
    """Parametrize a test over the workloads `names`. All except mlp are marked slow."""
    cases = [
        pytest.param(workloads.ALL_WORKLOADS[name], id=name, marks=[] if name == "mlp" else pytest.mark.slow)
        for name in names
    ]
    return pytest.mark.parametrize("workload", cases)


@parametrize_workloads(*workloads.MAIN_WORKLOADS, "resnet", "separable")
def test_pytorch_matches_loss_and_gradients(workload):
    x, y, loss, weights, grads = compute_reference(workload)

    def convert_layers(layers, is_grad):
        for layer in layers:
            weight = get_weight(layer)
            yield (
                weight if "table" in layer else weight.transpose(3, 2, 0, 1) if weight.ndim == 4 else weight.T
            )
            if "recurrent_kernel" in layer:
                yield from (
                    layer["recurrent_kernel"].T,
                    layer["bias"],
                    layer.get("recurrent_bias", is_grad * layer["bias"]),
                )
            elif "bias" in layer:
                yield layer["bias"]

    model = with_torch.build_model(workload)
    for parameter, value in zip(model.parameters(), convert_layers(weights, False), strict=True):
        assert parameter.shape == value.shape
        parameter.data.copy_(torch.tensor(value))
    actual_loss = with_torch.compute_loss(model, torch.tensor(x), torch.tensor(y))
    actual_loss.backward()
    assert_close(
        [actual_loss.item(), *(parameter.grad for parameter in model.parameters())],
        [loss, *convert_layers(grads, True)],
        1e-4,
    )


def split_heads(workload, qkv, out):
    """Return the query, key, value and output projections, reshaped to have a head axis."""
    head_shape = (workload.head_count, workload.width // workload.head_count)
    parts = [
        {
            name: np.split(leaf, 3, -1)[index].reshape(*leaf.shape[:-1], *head_shape)
            for name, leaf in qkv.items()
        }
        for index in range(3)
    ]
    return [*parts, out | {"kernel": out["kernel"].reshape(*head_shape, -1)}]


@parametrize_workloads(*workloads.MAIN_WORKLOADS, "resnet", "separable")
def test_flax_matches_loss_and_gradients(workload):
    import with_flax

    x, y, loss, weights, grads = compute_reference(workload)

    def convert_layers(layers):
        tree = {}
        layers = iter(layers)
        for layer in layers:
            if "table" in layer:
                kind, layer = "Embed", {"embedding": layer["table"]}
            elif "recurrent_kernel" in layer:
                gates = "ifgo" if workload.kind == "lstm" else "rzn"
                parts = {
                    name: dict(zip(gates, np.split(leaf, len(gates), -1), strict=True))
                    for name, leaf in layer.items()
                }
                layer = {
                    side + gate: {"kernel": parts[name][gate]}
                    for side, name in [("i", "kernel"), ("h", "recurrent_kernel")]
                    for gate in gates
                }
                for gate in gates:
                    layer["hi"[workload.kind == "gru"] + gate]["bias"] = parts["bias"][gate]
                if workload.kind == "gru":
                    layer["hn"]["bias"] = parts["recurrent_bias"]["n"]
                kind = "OptimizedLSTMCell" if workload.kind == "lstm" else "GRUCell"
            elif get_model_kind(workload) == "transformer" and get_weight(layer).shape == (
                workload.width,
                3 * workload.width,
            ):
                kind = "MultiHeadDotProductAttention"
                layer = dict(
                    zip(
                        ["query", "key", "value", "out"],
                        split_heads(workload, layer, next(layers)),
                        strict=True,
                    )
                )
            else:
                kind = {
                    1: "BatchNorm" if get_model_kind(workload) == "sequential" else "LayerNorm",
                    2: "Dense",
                    4: "Conv",
                }[get_weight(layer).ndim]
            tree[f"{kind}_{sum(name.startswith(kind) for name in tree)}"] = layer
        return tree

    apply, _, model_state = with_flax.build_model(workload, x)
    key = jax.random.key(0)
    compute_loss_and_grads = jax.jit(
        jax.value_and_grad(lambda params: with_flax.compute_loss(apply, params, model_state, key, x, y)[0])
    )
    assert_close(compute_loss_and_grads(convert_layers(weights)), (loss, convert_layers(grads)), 1e-4)


@parametrize_workloads(*workloads.MAIN_WORKLOADS)
def test_keras_matches_loss_and_gradients(workload):
    pytest.importorskip("keras")
    import with_keras

    x, y, loss, weights, grads = compute_reference(workload)

    def convert_layers(layers):
        layers = iter(layers)
        for layer in layers:
            if "recurrent_bias" in layer:  # Keras has the update gate before the reset gate
                order = np.arange(3 * workload.width).reshape(3, -1)[[1, 0, 2]].ravel()
                biases = np.stack([layer["bias"], layer["recurrent_bias"]])
                yield from (leaf[:, order] for leaf in (layer["kernel"], layer["recurrent_kernel"], biases))
                continue
            is_qkv = get_model_kind(workload) == "transformer" and get_weight(layer).shape == (
                workload.width,
                3 * workload.width,
            )
            for part in split_heads(workload, layer, next(layers)) if is_qkv else [layer]:
                yield from (
                    get_weight(part),
                    *(part[name] for name in ("recurrent_kernel", "bias") if name in part),
                )

    model = with_keras.build_model(workload)
    model_state = [variable.value for variable in model.non_trainable_variables]
    compute_loss_and_grads = jax.jit(
        jax.value_and_grad(lambda params: with_keras.LOSS(y, model.stateless_call(params, model_state, x)[0]))
    )
    assert_close(
        compute_loss_and_grads(list(convert_layers(weights))), (loss, list(convert_layers(grads))), 1e-4
    )


@parametrize_workloads("lstm", "transformer-tiny")
def test_peer_samplers_generate_varied_tokens(workload):
    import with_flax

    for peer in (with_torch, with_flax):
        ids = np.asarray(peer.make_sampler(workload)(45))
        assert ids.shape == (1, 46) and len(set(ids[0])) > 10
