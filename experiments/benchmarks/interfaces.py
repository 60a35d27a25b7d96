"""Benchmark the other APIs, each interleaved with its peer in one process, and print a Markdown table."""

import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import jax
import numpy as np
import optax
import torch
import with_flax
import with_tensortree
import with_torch
import workloads
from measurement import time_call
from reporting import format_median_and_range, print_header, print_row
from torch.nn import functional

import tensortree as tt
from tensortree import nn, ops


def compare_timings(title, function, peer_name, peer_function, round_count=7):
    def run_blocking(candidate):
        return jax.block_until_ready(candidate())

    times = [
        [1e3 * time_call(run_blocking, candidate) for candidate in (function, peer_function)]
        for _ in range(round_count + 1)
    ]
    tensortree_times, peer_times = zip(*times[1:], strict=True)
    ratio = median(peer_time / tensortree_time for tensortree_time, peer_time in times[1:])
    print_row(
        title,
        format_median_and_range(tensortree_times),
        f"{format_median_and_range(peer_times)}, {peer_name}",
        f"{ratio:.2f}",
    )


def init_trainer(model, x):
    trainer = tt.Trainer(model, "cross_entropy")
    return trainer, trainer.init(x[:1])


def benchmark_fit():
    workload = workloads.MAIN_WORKLOADS["cnn"]
    x, y = workload.generate_data(16 * workload.batch_size)
    trainer, state = init_trainer(nn.from_flax(with_flax.Model(workload)), x)
    train_flax = with_flax.make_trainer(workload, x, y)[0]
    options = {"batch_size": workload.batch_size, "progress": False}
    compare_timings(
        "fit a Flax CNN, 16 steps",
        lambda: trainer.fit(state, (x, y), steps=16, **options),
        "a jitted step",
        lambda: train_flax(16),
        5,
    )

    workload = workloads.MAIN_WORKLOADS["mlp"]
    x, y = workload.generate_data(600_000)
    trainer, state = init_trainer(with_tensortree.build_model(workload), x)
    train_flax = with_flax.make_trainer(workload, x, y)[0]
    compare_timings(
        "an epoch of 600,000 rows",
        lambda: trainer.fit(state, (x, y), epochs=1, **options),
        "Flax",
        lambda: train_flax(len(x) // workload.batch_size),
        3,
    )
    loader = [
        (x[start : start + workload.batch_size], y[start : start + workload.batch_size])
        for start in range(0, 1000 * workload.batch_size, workload.batch_size)
    ]
    compare_timings(
        "1,000 batches of a loader",
        lambda: trainer.fit(state, loader, epochs=1, progress=False),
        "Flax",
        lambda: train_flax(1000),
        5,
    )

    def fit_eight_epochs(run_directory):
        return trainer.fit(state, (x[:60_000], y[:60_000]), epochs=8, checkpoint=run_directory, **options)

    with tempfile.TemporaryDirectory() as temporary_directory:
        compare_timings(
            "fit with the report's probes and a save",
            lambda: fit_eight_epochs(tempfile.mkdtemp(dir=temporary_directory)),
            "without",
            lambda: fit_eight_epochs(None),
        )


def benchmark_evaluation(name):
    workload = workloads.MAIN_WORKLOADS[name]
    x, y = workload.generate_data(16 * workload.batch_size)
    trainer, state = init_trainer(with_tensortree.build_model(workload), x)
    model = with_torch.build_model(workload).eval()
    batches = list(
        zip(*(torch.from_numpy(array).split(workload.batch_size) for array in (x, y)), strict=True)
    )
    peer = torch.inference_mode()(
        lambda: sum(with_torch.compute_loss(model, *batch).item() for batch in batches)
    )
    compare_timings(
        f"evaluate the {name}, 16 batches",
        lambda: trainer.evaluate(state, (x, y), batch_size=workload.batch_size),
        "PyTorch",
        peer,
    )


def benchmark_parallel_trials():
    """Compare a sweep's threaded trials with `vmap`, excluding compilation."""
    workload = workloads.SWEEP_WORKLOAD
    x, y = workload.generate_data(workload.batch_size)
    trainer, state = init_trainer(with_tensortree.build_model(workload), x)

    def run_steps(state):
        return jax.lax.fori_loop(0, 500, lambda _, state: trainer.step(state, (x, y))[0], state)

    run_trial, run_vectorized_trials = jax.jit(run_steps), jax.jit(jax.vmap(run_steps))
    states = jax.tree.map(lambda leaf: np.stack([leaf] * 16), state)
    with ThreadPoolExecutor(jax.local_device_count()) as pool:
        compare_timings(
            "16 trials of 500 steps, on threads",
            lambda: list(
                pool.map(lambda trial_state: jax.block_until_ready(run_trial(trial_state)), [state] * 16)
            ),
            "vmap",
            lambda: run_vectorized_trials(states),
        )


def benchmark_tree_functions():
    tree = tt.tree.to_device({str(index): np.ones((16, 16), np.float32) for index in range(1000)})
    compare_timings(
        "tree.norm, 1,000 leaves", lambda: tt.tree.norm(tree), "optax", lambda: optax.tree.norm(tree)
    )
    compare_timings(
        "tree.axpy",
        lambda: tt.tree.axpy(tree, 0.5, tree),
        "optax",
        lambda: optax.tree.add_scale(tree, 0.5, tree),
    )
    compare_timings(
        "tree.to_host", lambda: tt.tree.to_host(tree), "jax.device_get", lambda: jax.device_get(tree)
    )


def benchmark_ops():
    def make_operands(*shape):
        array = np.random.default_rng(0).random(shape, np.float32)
        return jax.device_put(array), torch.from_numpy(array)

    (a, torch_a), (x, torch_x), (kernel, torch_kernel) = (
        make_operands(512, 512),
        make_operands(32, 32, 32, 32),
        make_operands(3, 3, 32, 64),
    )
    torch_x, torch_kernel = torch_x.permute(0, 3, 1, 2), torch_kernel.permute(3, 2, 0, 1).contiguous()
    query, torch_query = make_operands(8, 256, 4, 32)
    compare_timings("ops.gemm", lambda: ops.gemm(a, a), "PyTorch", lambda: torch_a @ torch_a, 15)
    compare_timings(
        "ops.conv",
        lambda: ops.conv(x, kernel),
        "PyTorch",
        lambda: functional.conv2d(torch_x, torch_kernel, padding=1),
        15,
    )
    compare_timings(
        "ops.max_pool", lambda: ops.max_pool(x, 2), "PyTorch", lambda: functional.max_pool2d(torch_x, 2), 15
    )
    compare_timings(
        "ops.attention",
        lambda: ops.attention(query, query, query, causal=True),
        "PyTorch",
        lambda: functional.scaled_dot_product_attention(*[torch_query.transpose(1, 2)] * 3, is_causal=True),
        15,
    )


def benchmark_import():
    def make_python_runner(code):
        return lambda: subprocess.run([sys.executable, "-c", code], check=True).returncode

    compare_timings(
        "import",
        make_python_runner("from tensortree import Trainer"),
        "Flax",
        make_python_runner("import flax.linen, optax"),
        5,
    )


if __name__ == "__main__":
    tt.configure()
    print_header("Operation", "Ours, ms", "Peer", "Ratio")
    for benchmark in (
        benchmark_fit,
        benchmark_parallel_trials,
        benchmark_tree_functions,
        benchmark_ops,
        benchmark_import,
    ):
        benchmark()
    for name in ("mlp", "cnn", "lstm", "transformer"):
        benchmark_evaluation(name)
