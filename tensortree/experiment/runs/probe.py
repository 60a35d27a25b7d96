"""Detection of changed user code by its outputs on synthetic inputs and weights.

A run's stored sources do not cover installed modules, the files that they read, or a `code` override.
"""

import json
import math
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tensortree import nn
from tensortree.data import Dataset
from tensortree.data.batches import as_batch, is_array_data
from tensortree.errors import TensortreeError
from tensortree.experiment.config.config import Config
from tensortree.experiment.config.document import JsonObject
from tensortree.experiment.runs.assembly import TrainingSetup
from tensortree.jaxprs import iterate_equations
from tensortree.train.change_detection import FLOAT32_TOLERANCE, LOW_PRECISION_TOLERANCE
from tensortree.tree.leaves import PyTree
from tensortree.tree.paths import map_with_path

ROW_COUNT = 2
MAX_OUTPUT_VALUES = 64
RANGE_ROW_COUNT, MAX_RANGE_FEATURES = 16, 64
_TABLE_SIZE = 4099  # A prime, so that the rows of a weight matrix differ.


def create_probe(setup: TrainingSetup) -> JsonObject:
    """Return the shapes of the inputs, and a sample of the outputs of each user-defined function."""
    config, dataset, model = setup.config, setup.dataset, setup.trainer.model
    has_user_function = config.has_user_layers or callable(config.loss) or not config.data.is_builtin
    if not has_user_function or config.top_level["shard"]:  # Sharded weights can exceed one device's memory.
        return {}
    try:
        x, y = _create_inputs(_describe_inputs([setup.example.x, setup.example.y]), _create_table())
        model_input = jax.eval_shape(dataset.preprocess or (lambda x: x), x)
        inputs = _describe_inputs({"x": x, "y": y, "model": model_input})
        cache = setup.trainer.functions.jitted  # The trials of a sweep share it, like the compiled step.
        key = create_probe, json.dumps(inputs), config.data.is_builtin or dataset.postprocess
        if key not in cache:
            cache[key] = _compute_outputs(
                config, dataset, model, (setup.state.params, setup.state.model_state), inputs
            )[0]
        return {"inputs": inputs, "outputs": cache[key], **_create_range_probe(setup, inputs["x"])}
    except Exception:  # A model that only its objective can call has no probe.
        return {}


def require_same_outputs(
    probe: JsonObject, config: Config, dataset: Dataset | None, model: nn.Layer, weights: PyTree
) -> None:
    """Raise if a function's outputs differ from those in `probe` by more than rounding error.

    `weights` is `(params, model_state)`, of which only the shapes are used.
    """
    if not probe:
        return
    outputs, relative_tolerance = _compute_outputs(config, dataset, model, weights, probe["inputs"])
    comparisons: list[tuple[str, object, object]] = [
        (name, probe["outputs"].get(name, values), values) for name, values in outputs.items()
    ]
    if "ranges" in probe and dataset:
        range_outputs = _preprocess_ranges(dataset, probe["inputs"]["x"], probe["ranges"])
        comparisons.append(("preprocess", probe["range_outputs"], range_outputs))
    for name, stored_values, values in comparisons:
        expected, actual = np.array(stored_values), np.array(values)
        tolerance = relative_tolerance * abs(expected).max(axis=0, initial=0)
        if expected.shape != actual.shape or not np.allclose(actual, expected, rtol=0, atol=tolerance):
            raise TensortreeError(
                f"the {name} computes other outputs than in training, so {', '.join(config.references)} or "
                "something that it imports or reads has changed. Undo the change, or accept it with the "
                "override checkpoint.allow_changes=[model]."
            )


def _compute_outputs(
    config: Config, dataset: Dataset | None, model: nn.Layer, weights: PyTree, inputs: JsonObject
) -> tuple[dict[str, list[float]], float]:
    """Return a sample of each function's outputs, and the relative tolerance for their precision."""

    def apply_functions(table: jax.Array) -> dict[str, jax.Array]:
        arrays = _create_inputs(inputs, table)
        params, model_state = (
            map_with_path(lambda path, leaf: _create_weight(path, leaf, table), tree) for tree in weights
        )
        # Batch statistics include variances, which must be positive.
        model_state = jax.tree.map(lambda x: abs(x) + 0.5 if x.dtype == table.dtype else x, model_state)
        context = nn.ApplyContext(key=jax.random.key(0))
        outputs = model.apply_with_context(params, model_state, arrays["model"], context)[0]
        results = {"model": outputs}
        if dataset and not config.data.is_builtin:
            results["preprocess"] = (dataset.preprocess or (lambda x: x))(arrays["x"])
            results["postprocess"] = (dataset.postprocess or (lambda x: x))(outputs)
        if callable(config.loss):
            results["loss"] = config.loss(outputs, arrays["y"])
        return {name: _sample_values(tree) for name, tree in results.items()}

    with jax.default_matmul_precision("highest"):
        traced = jax.jit(apply_functions).trace(table := _create_table())
        results = traced.lower().compile()(table)
    dtypes = {
        str(getattr(v.aval, "dtype", ""))
        for equation in iterate_equations(traced.jaxpr)
        for v in equation.outvars
    }
    names = ["preprocess", "model", "postprocess", "loss"]  # A change affects the later results too.
    outputs = {
        name: np.nan_to_num(results[name], posinf=0, neginf=0).tolist() for name in names if name in results
    }
    return outputs, LOW_PRECISION_TOLERANCE if dtypes & {"bfloat16", "float16"} else FLOAT32_TOLERANCE


def _create_range_probe(setup: TrainingSetup, descriptions: Any) -> JsonObject:
    """Return the range of each training input, and the outputs of a user's `preprocess` across the ranges."""
    dataset = setup.dataset
    if setup.config.data.is_builtin or not dataset.preprocess:
        return {}
    x = as_batch(dataset.train).x if is_array_data(dataset.train) else setup.example.x
    ranges = []
    for leaf in jax.tree.leaves(x):
        sample = np.nan_to_num(np.asarray(leaf[:: -(-leaf.size // 2**22)]), posinf=0, neginf=0)
        axis = 0 if sample[0].size <= MAX_RANGE_FEATURES else None
        ranges.append(np.array([sample.min(axis), sample.max(axis)], float).tolist())
    try:
        return {"ranges": ranges, "range_outputs": _preprocess_ranges(dataset, descriptions, ranges)}
    except Exception:  # A function that requires a specific batch size keeps the rest of the probe.
        return {}


def _preprocess_ranges(dataset: Dataset, descriptions: Any, ranges: list[Any]) -> list[list[float]]:
    """Return a sample of the output features of `preprocess` for rows that span `ranges`."""
    leaves, structure = jax.tree.flatten(_create_inputs(descriptions, _create_table()))
    arrays, generator = [], np.random.RandomState(0)
    for leaf, (low, high) in zip(leaves, map(np.array, ranges), strict=True):
        ranks = generator.rand(RANGE_ROW_COUNT, *leaf.shape[1:]).argsort(0)
        arrays.append((low + (high - low) * ranks / (RANGE_ROW_COUNT - 1)).astype(leaf.dtype))
    with jax.default_matmul_precision("highest"):
        outputs = jax.jit(dataset.preprocess or (lambda x: x))(jax.tree.unflatten(structure, arrays))
    rows = np.hstack(
        [np.real(x).astype(float).reshape(RANGE_ROW_COUNT, -1) for x in jax.tree.leaves(outputs)]
    )
    indices = np.unique(np.linspace(0, rows.shape[1] - 1, MAX_OUTPUT_VALUES).astype(int))
    return list(np.nan_to_num(rows[:, indices], posinf=0, neginf=0).tolist())


def _create_table() -> np.ndarray:
    """Return normal samples. Unlike `Generator`, `RandomState` gives the same ones in every NumPy version."""
    return np.random.RandomState(0).normal(size=_TABLE_SIZE).astype(np.float32)


def _describe_inputs(tree: PyTree) -> Any:
    """Replace each array with text such as `float32 2 28 28`, and each tuple with a list."""
    texts = jax.tree.map(lambda x: " ".join(map(str, [x.dtype, ROW_COUNT, *x.shape[1:]])), tree)
    return json.loads(json.dumps(texts))


def _create_inputs(descriptions: Any, table: Any) -> PyTree:
    def create_array(description: str) -> Any:
        name, *sizes = description.split()
        dtype, shape = jax.dtypes.canonicalize_dtype(name), tuple(map(int, sizes))
        values = table[np.arange(math.prod(shape)) % _TABLE_SIZE].reshape(shape)
        if name == "uint8" and len(shape) > 2:  # pixels
            return (abs(values) * 100 % 256).astype(dtype)
        # 0 and 1 are valid token ids and labels.
        return (values if jnp.issubdtype(dtype, jnp.inexact) else values > 0).astype(dtype)

    return jax.tree.map(create_array, descriptions)


def _create_weight(path: str, leaf: Any, table: jax.Array) -> Any:
    if not hasattr(leaf, "dtype"):
        return leaf
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return jnp.broadcast_to(jax.random.key(0), leaf.shape)
    if not jnp.issubdtype(leaf.dtype, jnp.inexact):
        return jnp.zeros(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype))
    indices = (jnp.arange(leaf.size) + zlib.crc32(path.encode()) % _TABLE_SIZE) % _TABLE_SIZE
    scale = 1 / math.sqrt(math.prod(leaf.shape[:-1]) or 1)
    return (table[indices].reshape(leaf.shape) * scale).astype(jax.dtypes.canonicalize_dtype(leaf.dtype))


def _sample_values(tree: PyTree) -> jax.Array:
    values = jnp.concatenate([jnp.real(jnp.ravel(leaf)).astype(float) for leaf in jax.tree.leaves(tree)])
    return values[np.unique(np.linspace(0, values.size - 1, MAX_OUTPUT_VALUES).astype(int))]
