"""Evaluate `tensortree init`'s configs on three public tables, and time the startup on a large table."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb

import tensortree as tt
from tensortree import experiment

TABLES = {"penguins": ("species", []), "titanic": ("survived", ["alive"]), "mpg": ("mpg", ["name"])}


def report_scores(data_directory, temporary_directory, seed_count):
    print("| Table | Score | Mean | Range |\n| --- | --- | --- | --- |")
    for name, (target, drop) in TABLES.items():
        config = experiment.init(
            data_directory / f"{name}.csv",
            temporary_directory / f"{name}.yaml",
            {"data.drop": drop},
            target=target,
        )
        runs = [
            tt.run(config, temporary_directory / f"{name}{seed}", {"seed": seed}, quiet=True)
            for seed in range(seed_count)
        ]
        metric = "rmse" if "rmse" in runs[0]["validation"] else "accuracy"
        scores = [run["validation"][metric] for run in runs]
        print(f"| {name} | {metric} | {statistics.mean(scores):.3f} | {min(scores):.3f}–{max(scores):.3f} |")


def time_first_step(temporary_directory, row_count):
    """Time one training step, from start to exit, on a generated table.

    Its 50 columns are 38 numeric, 9 categorical, a date, an identifier and the target.
    """
    columns = [f"round(random() * 100, 4) AS n{index}" for index in range(38)]
    columns += [f"['red', 'green', 'blue'][1 + floor(random() * 3)::INT] AS c{index}" for index in range(9)]
    columns += ["DATE '2020-01-01' + floor(random() * 900)::INT AS day", "'u' || range AS user_name"]
    query = f"SELECT *, n0 + n1 > 100 AS label FROM (SELECT {', '.join(columns)} FROM range({row_count}))"
    print("\n| File | MB | Seconds to train one step, save and exit |\n| --- | --- | --- |")
    for suffix in ("csv", "parquet"):
        file = temporary_directory / f"{suffix}.{suffix}"
        duckdb.sql(f"COPY ({query}) TO '{file}'")
        config = experiment.init(file, file.with_suffix(".yaml"))
        train_arguments = ["train", config, "train.steps=1", "--out", temporary_directory / suffix, "--quiet"]
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "tensortree", *train_arguments], check=True)
        print(f"| {suffix} | {file.stat().st_size / 1e6:.0f} | {time.perf_counter() - start:.1f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data_directory", type=Path, help="contains seaborn-data's penguins.csv, titanic.csv and mpg.csv"
    )
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--rows", type=int, default=1_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        report_scores(options.data_directory, Path(temporary_directory), options.seeds)
        time_first_step(Path(temporary_directory), options.rows)
