"""Inject faults: kill training runs and corrupt checkpoints at random, and count the results.

Exit with status 1 if a resumed run differs from the uninterrupted one, or a corruption is not detected.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import tensortree as tt

COMMAND = [sys.executable, "-m", "tensortree"]


def read_leaf_bytes(path, **options):
    leaves = tt.tree.flatten(tt.load(path, **options))
    return {
        name: leaf if leaf is None else (leaf.dtype, leaf.shape, leaf.tobytes())
        for name, leaf in leaves.items()
    }


def read_run_results(run_directory):
    """Return the bytes of the last and the best checkpoint, and the metrics and summary files."""
    texts = [(run_directory / name).read_text() for name in ("metrics.jsonl", "summary.json")]
    return read_leaf_bytes(run_directory, which="last"), read_leaf_bytes(run_directory, which="best"), texts


def start_training(data_file, run_directory):
    """Start a training process, and return it once it has created its run directory."""
    config = Path(__file__).with_name("config.yaml")
    process = subprocess.Popen(
        [*COMMAND, "train", config, f"data.path={data_file}", "--out", run_directory, "--quiet"]
    )
    while not (run_directory / "config.yaml").exists() and process.poll() is None:
        time.sleep(0.002)
    return process


def count_records(run_directory):
    file = run_directory / "metrics.jsonl"
    return file.read_bytes().count(b"\n") if file.exists() else 0


def run_uninterrupted_training(temporary_directory):
    """Generate the data and train without interruption. Return the data file and the run directory."""
    rng, data_file = np.random.default_rng(0), temporary_directory / "blobs.npz"
    y = rng.integers(4, size=600)
    np.savez(data_file, x=rng.normal(size=(4, 12))[y] * 0.6 + rng.normal(size=(600, 12)), y=y)
    if start_training(data_file, temporary_directory / "uninterrupted").wait():
        sys.exit("the uninterrupted run failed")
    return data_file, temporary_directory / "uninterrupted"


def kill_and_resume(data_file, run_directory, record_count, delay_seconds, expected):
    """Kill a run after `record_count` records and `delay_seconds`, resume it, and compare the result.

    Counting records distributes the kills over the run, independently of machine load.
    """
    process = start_training(data_file, run_directory)
    while count_records(run_directory) < record_count and process.poll() is None:
        time.sleep(0.001)
    time.sleep(delay_seconds)
    process.kill()
    process.wait()
    if (run_directory / "summary.json").exists():
        shutil.rmtree(run_directory)
        return kill_and_resume(
            data_file, run_directory, record_count // 2, delay_seconds / 2, expected
        )  # the run had finished
    was_saving = any(run_directory.glob("checkpoints/.saving-*"))
    kill_phase = (
        "inside a save"
        if was_saving
        else "between saves"
        if any(run_directory.glob("checkpoints/step-*"))
        else "before any save"
    )
    resumed = subprocess.run([*COMMAND, "resume", run_directory, "--quiet"], check=False)
    return kill_phase, "identical" if resumed.returncode == 0 and read_run_results(
        run_directory
    ) == expected else "DIFFERENT"


def corrupt_checkpoint(checkpoint, count, rng):
    expected, results = read_leaf_bytes(checkpoint), Counter()
    files = sorted(checkpoint.iterdir())
    for _ in range(count):
        file = files[rng.integers(len(files))]
        original = file.read_bytes()
        # Half of the offsets are in the first 4,096 bytes, where a tensor file has its header.
        offset = rng.integers(min(len(original), rng.choice([4096, len(original)])))
        flipped = (
            original[:offset] + bytes([original[offset] ^ rng.integers(1, 256)]) + original[offset + 1 :]
        )
        kind, content = ("flip", flipped) if rng.random() < 0.75 else ("truncation", original[:offset])
        file.write_bytes(content)
        try:
            result = "loaded unchanged" if read_leaf_bytes(checkpoint) == expected else "DIFFERENT"
        except tt.TensortreeError as error:
            result = "rejected, file named" if file.name in str(error) else "rejected"
        results[f"{kind} in {file.suffix}", result] += 1
        file.write_bytes(original)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--damages", dest="corruptions", type=int, default=1000)
    options, rng = parser.parse_args(), np.random.default_rng(1)
    with tempfile.TemporaryDirectory() as temporary_directory, ThreadPoolExecutor(2) as pool:
        data_file, run_directory = run_uninterrupted_training(Path(temporary_directory))
        expected = read_run_results(run_directory)
        trials = [
            pool.submit(
                kill_and_resume,
                data_file,
                Path(temporary_directory, str(trial)),
                rng.integers(count_records(run_directory) + 1),
                delay_seconds,
                expected,
            )
            for trial, delay_seconds in enumerate(rng.uniform(0, 0.02, options.kills))
        ]
        results = Counter(
            (f"kill {kill_phase}", result) for kill_phase, result in (trial.result() for trial in trials)
        )
        results += corrupt_checkpoint(max(run_directory.glob("checkpoints/step-*")), options.corruptions, rng)
        steps = [int(tt.load(run_directory, select="step", which=which)) for which in ("last", "best")]
    print("The uninterrupted run stops early at step {}, and its best is step {}.\n".format(*steps))
    print("| Fault | Result | Count |\n| --- | --- | --- |")
    for (fault, result), count in sorted(results.items()):
        print(f"| {fault} | {result} | {count} |")
    sys.exit(any(result == "DIFFERENT" for _, result in results))


if __name__ == "__main__":
    main()
