import gzip
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

import tensortree as tt
from tensortree import backend

ROOT = Path(__file__).parent.parent


def mark_slow_except(values, *fast_values):
    """Return `values` as pytest parameters, marked slow unless they are among `fast_values`."""
    return [pytest.param(value, marks=() if value in fast_values else pytest.mark.slow) for value in values]


def sample_normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def use_kernels(kernels):
    return backend.use_backend(backend.resolve_backend(backend.get_default_device(), kernels))


def make_blobs(size=103, features=5, classes=3, seed=0):
    y = np.random.default_rng(seed).integers(classes, size=size)
    return sample_normal(size, features, seed=seed) + 3 * sample_normal(classes, features)[y], y


def get_leaf_bytes(tree):
    def encode_leaf(leaf):
        if isinstance(leaf, jax.Array) and jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return str(leaf.dtype), encode_leaf(jax.random.key_data(leaf))
        if hasattr(leaf, "dtype"):
            return leaf.dtype.name, leaf.shape, np.asarray(leaf).tobytes()
        return repr(leaf)

    return {path: encode_leaf(leaf) for path, leaf in tt.tree.flatten(tree).items()}


def assert_close(actual, expected, tolerance=1e-5):
    actual, expected = tt.tree.flatten(actual), tt.tree.flatten(expected)
    assert actual.keys() == expected.keys()
    for path, leaf in expected.items():
        assert np.shape(actual[path]) == np.shape(leaf), path
        if leaf is not None:
            arrays = np.asarray(actual[path], np.float64), np.asarray(leaf, np.float64)
            np.testing.assert_allclose(*arrays, rtol=tolerance, atol=tolerance, err_msg=path)


def run_command(*arguments, **options):
    return subprocess.run(
        [sys.executable, "-m", "tensortree", *map(str, arguments)], capture_output=True, text=True, **options
    )


def encode_idx(array):
    return (
        bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.astype("u1").tobytes()
    )


def write_idx_directory(directory, size=60, side=8, zipped=False):
    """Write IDX files of images whose label is the index of their brightest row. Return `(x, y)`."""
    directory.mkdir(exist_ok=True)
    y = np.arange(size) % 4
    x = np.random.default_rng(0).integers(50, size=(size, side, side))
    x[np.arange(size), y] = 255
    for split in ["train", "t10k"]:
        for name, array in [("images-idx3", x), ("labels-idx1", y)]:
            content = gzip.compress(encode_idx(array)) if zipped else encode_idx(array)
            (directory / f"{split}-{name}-ubyte{'.gz' * zipped}").write_bytes(content)
    return x, y


class CompilationRecorder:
    """Records the name of each function that XLA compiles inside a `with` block."""

    def __enter__(self):
        self.names = []
        jax.monitoring.register_event_duration_secs_listener(self.record_event)
        return self.names

    def record_event(self, event, _, fun_name="", **__):
        if event.endswith("backend_compile_duration"):
            self.names.append(fun_name)

    def __exit__(self, *_):
        jax.monitoring.unregister_event_duration_listener(self.record_event)


def assert_matches_torch(function, reference, *arrays, tolerance=2e-4):
    """Assert that the outputs and gradients of `function` match those of `reference` in float64."""
    import torch  # imported here, so that the other helpers work without PyTorch

    tensors = [torch.tensor(np.array(array), dtype=torch.float64, requires_grad=True) for array in arrays]
    expected = jax.tree.leaves(reference(*tensors))
    cotangents = [sample_normal(*output.shape, seed=99) for output in expected]
    total = sum(
        (output * torch.tensor(cotangent)).sum()
        for output, cotangent in zip(expected, cotangents, strict=True)
    )
    expected_grads = torch.autograd.grad(total, tensors, allow_unused=True, materialize_grads=True)

    @jax.jit
    def compute_outputs_and_grads(*arrays):
        outputs, pullback = jax.vjp(lambda *arrays: jax.tree.leaves(function(*arrays)), *arrays)
        return outputs, pullback(cotangents)

    assert_close(
        compute_outputs_and_grads(*arrays),
        ([output.detach() for output in expected], expected_grads),
        tolerance,
    )


def write_image_directory(directory, count=10):
    """Write `count` images of different heights for each of the classes "dark" and "light"."""
    rng = np.random.default_rng(0)
    for name, min_value in [("dark", 0), ("light", 155)]:
        (directory / name).mkdir(parents=True)
        for index in range(count):
            pixels = rng.integers(min_value, min_value + 100, (8 + index, 12, 3), np.uint8)
            Image.fromarray(pixels).save(directory / name / f"{index}.png")


def write_table(file, row_count=120):
    """Write a CSV file in which `kind` is a function of the weight, and `price` of weight and color."""
    rng, lines = np.random.default_rng(0), ["Body Weight,colour,kind,price"]
    for index in range(row_count):
        color, weight = ["red", "blue"][index % 2], rng.uniform(1, 4) + 5 * (index % 3 == 0)
        price = 5e4 + 1e3 * weight + 2e3 * (index % 2)
        lines.append(f"{weight:.2f},{color},{'=big' if weight > 5 else 'small'},{price:.1f}")
    file.write_text("\n".join(lines))
    return file
