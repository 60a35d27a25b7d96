"""The timed tasks of each framework's process. Each result is printed as one line of JSON."""

import atexit
import gc
import gzip
import itertools
import json
import resource
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import workloads

EPOCHS = 5
SAMPLE_LENGTH = 1000
SWEEP = {"learning_rate": [1e-2, 3e-3, 1e-3, 3e-4], "seed": [0, 1, 2, 3]}  # as in sweep.yaml


def has_option(name):
    return name in sys.argv[3:]


def sample_batch_indices(row_count, batch_size, steps):
    rng = np.random.default_rng()
    permutations = [rng.permutation(row_count) for _ in range(-(-steps * batch_size // row_count))]
    return np.concatenate(permutations)[: steps * batch_size].reshape(steps, batch_size)


def time_call(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def time_steps(framework, name):
    """Report the time to the first step, then time one round for each line on standard input."""
    workload = workloads.ALL_WORKLOADS[name]
    x, y = workload.generate_data(workload.batch_size * (64 if workload.batch_size < 256 else 16))
    start = time.perf_counter()
    train, predict = framework.make_trainer(workload, x, y)
    train(1)
    print_result({"first_s": time.perf_counter() - start})
    steps_per_epoch, steps = len(x) // workload.batch_size, None
    for _ in sys.stdin:
        steps = steps or calibrate_step_count(train, steps_per_epoch)
        print_result({"ms": 1e3 * time_call(train, steps) / steps})
    result = {"peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}
    if device_bytes := get_peak_device_bytes():
        result["device_mb"] = device_bytes / 2**20
    if has_option("predict"):
        batch_count = min(steps, steps_per_epoch)
        times = [
            time_call(predict, x[: batch_count * workload.batch_size], workload.batch_size) for _ in range(4)
        ]
        result["predict_ms"] = 1e3 * statistics.median(times[1:]) / batch_count
    return result


def calibrate_step_count(train, steps_per_epoch):
    """Return a step count at which per-call overhead, such as copying the state, is at most 10%."""
    steps, target_seconds = 2, max(0.3 if has_option("brief") else 0.8, 10 * time_call(train, 1))
    while (elapsed := time_call(train, steps)) < target_seconds / 4:
        steps *= 4
    steps = max(2, round(steps * target_seconds / elapsed))
    return steps - steps % steps_per_epoch * (steps > steps_per_epoch)  # Keras runs complete epochs only


def get_peak_device_bytes():
    """Return the peak bytes of the framework's GPU allocator, or None on a CPU."""
    if "jax" in sys.modules:
        return (sys.modules["jax"].devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    cuda = sys.modules["torch"].cuda
    return cuda.max_memory_allocated() if cuda.is_available() else None


def print_result(result):
    print(json.dumps(result), flush=True)


def time_sampling(framework, name):
    sample = framework.make_sampler(workloads.ALL_WORKLOADS[name])
    first_seconds, *later_seconds = (time_call(sample, SAMPLE_LENGTH) for _ in range(4))
    return {"first_s": first_seconds, "ms": 1e3 * statistics.median(later_seconds)}


def train_five_epochs(framework, data_directory):
    def read_split(split):
        images, labels = (
            np.frombuffer(
                gzip.decompress(Path(data_directory, f"{split}-{file_kind}-ubyte.gz").read_bytes()),
                "u1",
                offset=header_bytes,
            )
            for file_kind, header_bytes in [("images-idx3", 16), ("labels-idx1", 8)]
        )
        return images.reshape(-1, 784) / np.float32(255), labels.astype(np.int64)

    workload, (x, y) = workloads.MAIN_WORKLOADS["mlp"], read_split("train")
    train, predict = framework.make_trainer(workload, x, y)
    train(-(-EPOCHS * len(x) // workload.batch_size))
    x, y = read_split("t10k")
    return {"score": float((np.argmax(predict(x, 2000), -1) == y).mean())}


def run_sweep(framework, file):
    """Run every fit of `SWEEP` with validation after each epoch, and return the best mean final accuracy."""
    (x, y), scores = (np.load(file)[name] for name in "xy"), {}
    for learning_rate, seed in itertools.product(*SWEEP.values()):
        validation_indices, train_indices = np.split(
            np.random.default_rng(seed).permutation(len(x)), [len(x) // 5]
        )
        accuracy = framework.fit_digits(
            (x[train_indices], y[train_indices]),
            (x[validation_indices], y[validation_indices]),
            int(sys.argv[3]),
            learning_rate,
            seed,
        )
        scores.setdefault(learning_rate, []).append(accuracy)
    return {"score": max(map(statistics.mean, scores.values()))}


def main(framework):
    """Run the task that the command line names.

    `framework.make_trainer(workload, x, y)` returns a blocking `train(steps)` and `predict(x, batch_size)`.
    """
    atexit.register(gc.freeze)  # as the tensortree command does
    tasks = {"steps": time_steps, "sample": time_sampling, "epochs": train_five_epochs, "sweep": run_sweep}
    print_result(tasks[sys.argv[1]](framework, sys.argv[2]))
