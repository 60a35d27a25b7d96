"""Generation of an initial config for a dataset, with hyperparameters that depend on its size."""

import contextlib
import json
import math
import os
import re
import warnings
from pathlib import Path

import numpy as np

from tensortree.data import Dataset
from tensortree.data.tables.file_formats import is_table_path
from tensortree.data.tables.layout import ReadOptions, normalize_column_name
from tensortree.data.tables.leakage import TargetCopyWarning
from tensortree.data.tables.raw_table import RawTable
from tensortree.errors import TensortreeError, prefix_errors
from tensortree.experiment.config.config import load_config
from tensortree.experiment.config.document import Document, JsonObject, Overrides, PathLike
from tensortree.experiment.config.resolution import get_first_example
from tensortree.experiment.runs.assembly import load_dataset
from tensortree.experiment.runs.run_description import describe_dataset
from tensortree.filesystem import parse_local_path

_TARGET_COLUMN_NAMES = ["target", "label", "class", "y"]
_UNSUPPORTED_SUFFIXES = (".npy", ".gz", ".bz2", ".xz", ".zst", ".zip", ".h5", ".pkl", ".pt")


def init(
    file: PathLike, out: PathLike | None = None, overrides: Overrides = (), *, target: str | None = None
) -> Path:
    """Write a config for the data in `file` to `out`, by default `STEM.yaml`. `overrides` apply to `data`."""
    data_path = parse_local_path(file)
    config_file = parse_local_path(out or f"{data_path.resolve().stem}.yaml")
    if not data_path.exists():
        raise TensortreeError(f"{file} does not exist")
    if config_file.exists():
        raise TensortreeError(
            f"{config_file} already exists and is never overwritten. Choose another path with --out."
        )
    values = Document(
        {"data": {"type": _infer_data_type(data_path, target), "path": data_path}}, overrides
    ).values
    if other_sections := sorted(values.keys() - {"data"}):
        raise TensortreeError(
            f"init accepts only overrides of data, such as data.decimal=',', found {other_sections[0]}. "
            "Edit other sections in the generated file."
        )
    options, comments = dict(values["data"]), []
    if options["type"] == "table" and not options.setdefault("target", target):
        options["target"] = _infer_target_column(data_path, options)
        comments.append("The target column was inferred. To predict another column, run init with --target.")
    with prefix_errors("with an inferred --target") if comments else contextlib.nullcontext():
        dataset = _load_dataset(options)
    if target_copies := (dataset.fitted or {}).get("target_copies"):
        drop = options.get("drop", [])
        options["drop"] = [*([drop] if isinstance(drop, str) else drop), *target_copies]
        comments += [f"{name!r} is under drop because it repeats the target." for name in target_copies]
        dataset = _load_dataset(options)
    if options["type"] == "text":
        comments.append("The file is read as plain text. If it is a table, run init with --target.")
    if options["type"] == "table":
        options.setdefault("drop", [])
        comments.append("Add to drop the columns that leak the target or are unavailable at prediction time.")
    relative_path = os.path.relpath(data_path.resolve(), config_file.resolve().parent)
    options["path"] = str(data_path.resolve()) if relative_path.count("..") > 2 else relative_path
    lines = [f"# {line}" for line in [*describe_dataset(dataset).splitlines(), *comments]]
    lines += [
        "seed: 0",
        "data:",
        *(f"  {key}: {_format_yaml_value(value)}" for key, value in options.items()),
    ]
    config_file.parent.mkdir(parents=True, exist_ok=True)
    config_file.write_text("\n".join([*lines, *_format_training_sections(dataset), ""]), encoding="utf-8")
    return config_file


def _load_dataset(options: JsonObject) -> Dataset:
    with warnings.catch_warnings(action="ignore", category=TargetCopyWarning):
        return load_dataset(load_config({"data": options, "model": "mlp", "train": {"steps": 1}}))


def _infer_data_type(data_path: Path, target: str | None) -> str:
    if is_table_path(data_path):
        return "table"
    if data_path.is_dir():
        return "idx" if any(re.search(r"idx\d", file.name) for file in data_path.iterdir()) else "images"
    suffix = data_path.suffix.lower()
    if suffix == ".npz":
        return "npz"
    if suffix in _UNSUPPORTED_SUFFIXES and not (target and suffix in (".gz", ".bz2", ".xz")):
        raise TensortreeError(
            f"{data_path}: expected CSV, TSV, JSON Lines, a workbook, Parquet, .npz or plain text; "
            "extract or convert the file"
        )
    return "table" if target else "text"


def _infer_target_column(file: Path, options: JsonObject) -> str:
    """Return the first column that matches `_TARGET_COLUMN_NAMES`, or else the last column."""
    # A placeholder target lets the config validate the other options before they are used.
    arguments = load_config(
        {"data": options | {"target": "y"}, "model": "mlp", "train": {"steps": 1}}
    ).data.arguments
    read_options = {name: arguments[name] for name in ("separator", "encoding", "header", "sheet")}
    with prefix_errors(file):
        table = RawTable(file, ReadOptions(**read_options))
    matches = [
        table.columns[key] for key in map(normalize_column_name, _TARGET_COLUMN_NAMES) if key in table.columns
    ]
    return (matches[0] if matches else [*table.columns.values()][-1]).name


def _format_training_sections(dataset: Dataset) -> list[str]:
    """Return the YAML lines of the sections `model`, `optimizer` and `train`."""
    row_count, x = len(dataset.train[1]), get_first_example(dataset.train).x
    if dataset.vocabulary:
        steps = int(np.clip(dataset.train[1].size // 500, 100, 3000))
        return [
            "model: {type: gru, features: 256, layers: 2, dropout: 0.1}  # or lstm, or transformer",
            *_format_adam_section(peak_rate=5e-3, weight_decay=0.05),
            "  clip_norm: 1.0",
            f"train: {{steps: {steps}, batch_size: 16, patience: 3}}  # stops early on validation loss",
        ]
    if np.ndim(x) == 4:
        side = min(x.shape[1:3])
        channels = [32, 64, 64, 64][: int(np.clip(math.log2(side) - 2, 1, 4))]
        batch_size = 32 if row_count < 10_000 else 128
        epochs = int(np.clip(round(1000 * batch_size / row_count), 8, 60))
        return [
            "# Add flip: true if a horizontal flip preserves an image's class.",
            f"model: {{type: cnn, channels: {channels}, norm: batch, dropout: 0.25, crop: {side // 16}}}",
            *_format_adam_section(peak_rate=2e-3, weight_decay=0.05),
            f"train: {{epochs: {epochs}, batch_size: {batch_size}}}",
        ]
    batch_size, hidden_sizes, steps = (32, [64, 64], 800) if row_count < 5000 else (256, [256, 128], 5000)
    epochs = int(np.clip(round(steps * batch_size / row_count), 5, 200))
    return [
        f"model: {{type: mlp, hidden: {hidden_sizes}, dropout: 0.1}}",
        *_format_adam_section(peak_rate=3e-3, weight_decay=0.1),
        f"train: {{epochs: {epochs}, batch_size: {batch_size}}}",
    ]


def _format_adam_section(peak_rate: float, weight_decay: float) -> list[str]:
    return [
        "optimizer:",
        "  type: adam",
        f"  learning_rate: {{type: cosine, peak: {peak_rate}}}  # decays to 0 at the last step",
        f"  weight_decay: {weight_decay}",
    ]


def _format_yaml_value(value: object) -> str:
    """Return `value` as an unquoted YAML string if that is unambiguous, or else as JSON, a subset of YAML."""
    if isinstance(value, str) and re.fullmatch(r"(?!(?i:true|false|null)$)[A-Za-z/][\w./-]*", value):
        return value
    return json.dumps(value, ensure_ascii=not str(value).isprintable())
