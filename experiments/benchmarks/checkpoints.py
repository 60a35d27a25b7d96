"""Benchmark saving and loading against Orbax and `torch.save`: time and added peak memory.

Each case runs in a separate process, interleaved with the others. Peak memory is read from Linux's /proc.
"""

import argparse
import json
import re
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
from processes import Process
from reporting import format_median_and_range, print_header, print_row

TREE_SHAPES = {"1,000 small leaves": (1000, (16, 16)), "400 MB": (25, (2000, 2000))}
METHODS = ["tensortree", "tensortree, background", "Orbax", "torch.save"]


def make_save_and_load(method, arrays):
    """Return `save(path)`, which may return a function that awaits it, and `load(path)` onto the device."""
    if method == "torch.save":
        import torch

        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        return lambda path: torch.save(tensors, path), torch.load

    import jax

    tree = jax.block_until_ready(jax.device_put(arrays))
    if method == "Orbax":
        import orbax.checkpoint as ocp

        orbax = ocp.StandardCheckpointer()

        def save(path):
            orbax.save(path, tree)
            orbax.wait_until_finished()

        return save, lambda path: jax.block_until_ready(orbax.restore(path, tree))

    import tensortree as tt

    def save(path):
        pending = tt.save(path, tree, background="background" in method)
        return pending and pending.wait

    return save, lambda path: jax.block_until_ready(tt.load(path, like=tree))


def read_memory_megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure_action(action, path):
    """Return the milliseconds until `action` returns, and the peak megabytes added until it completes."""
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    initial_megabytes, start = read_memory_megabytes("VmRSS"), time.perf_counter()
    result = action(path)
    elapsed = time.perf_counter() - start
    if callable(result):
        result()
    return 1e3 * elapsed, read_memory_megabytes("VmHWM") - initial_megabytes


def run_worker(method, tree_name):
    leaf_count, shape = TREE_SHAPES[tree_name]
    rng = np.random.default_rng(0)
    save, load = make_save_and_load(
        method, {f"leaf{index}": rng.random(shape, np.float32) for index in range(leaf_count)}
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        paths = [Path(temporary_directory, str(index)) for index in range(4)]
        measurements = [[measure_action(action, path) for path in paths] for action in (save, load)]
    # The first call is a warmup: its time is excluded, but its memory is included.
    print(
        json.dumps([[median(ms for ms, _ in runs[1:]), max(mb for _, mb in runs)] for runs in measurements])
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    round_count = parser.parse_args().rounds
    print_header("Tree", "Method", "Save, ms", "Added MB", "Load, ms", "Added MB")
    for tree_name in TREE_SHAPES:
        results = {method: [] for method in METHODS}
        for _ in range(round_count):
            for method, measurements in results.items():
                with tempfile.TemporaryDirectory() as cache_directory:
                    output, _ = Process(
                        [Path(__file__).name, "worker", method, tree_name], cache_directory
                    ).wait_for_exit()
                measurements.append(json.loads(output))
        for method, measurements in results.items():
            cells = [
                (format_median_and_range(list(ms)), f"{median(mb):.0f}")
                for ms, mb in np.transpose(measurements, (1, 2, 0))
            ]
            print_row(tree_name, method, *cells[0], *cells[1])


if __name__ == "__main__":
    run_worker(*sys.argv[2:]) if sys.argv[1:2] == ["worker"] else main()
