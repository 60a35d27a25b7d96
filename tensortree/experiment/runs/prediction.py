"""Prediction on a file of new inputs with a trained run."""

import codecs
import dataclasses
import re
from pathlib import Path

import numpy as np

from tensortree import data
from tensortree.checkpoint.tensor_files import write_npz
from tensortree.data.dataset import scale_pixels
from tensortree.data.idx_files import read_idx
from tensortree.data.image_files import load_prediction_images
from tensortree.data.npz_files import load_prediction_inputs
from tensortree.data.tables.raw_table import RawTable
from tensortree.data.tables.records import MAX_ROW_BYTES, split_records
from tensortree.data.tables.source import load_prediction_rows
from tensortree.data.tables.writing import write_csv
from tensortree.errors import TensortreeError
from tensortree.experiment.config.document import Overrides, PathLike
from tensortree.experiment.run_directory import require_replaceable
from tensortree.experiment.runs.assembly import load_dataset
from tensortree.experiment.runs.trained_run import TrainedRun, require_same_scaling
from tensortree.filesystem import parse_local_path, replace_atomically
from tensortree.tree.archives import read_npz
from tensortree.tree.leaves import describe_leaf

type Columns = dict[str, np.ndarray]


def predict(
    run: PathLike,
    file: PathLike,
    overrides: Overrides = (),
    *,
    out: PathLike | None = None,
    which: str | None = None,
    trust_code: bool = False,
) -> Columns:
    """Return the column `prediction` and, for a classifier, `probability_LABEL` for each class.

    `file` has the type of the run's data: a table, an image, a directory of images, or arrays. Rows keep
    their input order. `out` is an `.npz` file or a CSV file, which starts with an input table's columns.
    """
    input_file, output_file = parse_local_path(file), None if out is None else parse_local_path(out)
    trained_run = TrainedRun(run, which, overrides, trust_code)
    if output_file:
        if output_file.resolve() in {input_file.resolve(), trained_run.config.data.arguments.get("path")}:
            raise TensortreeError(f"out={out} is an input data file; choose another path for the predictions")
        if output_file.suffix.lower() not in (".csv", ".npz"):
            raise TensortreeError(f"out={out} must have the suffix .csv or .npz")
        require_replaceable(output_file, lambda: _contains_predictions(output_file))
    with trained_run.config.use_environment():
        dataset, input_table, columns = _load_inputs(trained_run, input_file)
        setup = trained_run.restore_setup(dataset)
        outputs = setup.trainer.predict(setup.state, dataset.train[0])
    if not isinstance(outputs, np.ndarray):
        raise TensortreeError("the model has multiple outputs; use Trainer.predict from Python")
    if not (is_finite := np.isfinite(outputs).reshape(len(outputs), -1).all(1)).all():
        raise TensortreeError(
            f"{file}: the model's output for example {is_finite.argmin() + 1} is not finite"
        )
    fingerprint = trained_run.fingerprint
    if setup.config.objective and fingerprint and outputs.shape[-1] != fingerprint.classes:
        dataset = dataclasses.replace(dataset, classes=None)  # The outputs are not class logits.
    columns |= _decode_outputs(outputs, dataset, setup.config.train["loss"])
    if output_file:
        with replace_atomically(output_file) as staging_file:
            if output_file.suffix.lower() == ".npz":
                write_npz(staging_file, columns)
            else:
                # The BOM lets a run whose encoding is not UTF-8 read this file.
                encoding = codecs.lookup(trained_run.config.data.arguments.get("encoding", "utf-8")).name
                with_bom = bool(input_table) and not encoding.startswith("utf-8")
                write_csv(staging_file, _flatten_columns(columns), input_table, with_bom=with_bom)
    return columns


def _contains_predictions(file: Path) -> bool:
    if file.suffix.lower() == ".npz":
        return "prediction" in read_npz(file)
    with file.open(encoding="utf-8-sig", errors="replace") as stream:
        _, names = next(split_records(stream.read(MAX_ROW_BYTES), ",", strict=False), (0, [""]))
    return not {"prediction", "prediction_0"}.isdisjoint(names)


def _load_inputs(trained_run: TrainedRun, file: Path) -> tuple[data.Dataset, RawTable | None, Columns]:
    """Return the inputs as a training split, and the table or columns that identify the output rows."""
    source, preprocessing = trained_run.config.data, trained_run.directory.read_preprocessing()
    if "vocabulary" in preprocessing:
        raise TensortreeError("the run was trained on text: use sample, or eval with a text file")
    if source.factory is data.table:
        trained_run.validate_encoding(file)
        return *load_prediction_rows(file, preprocessing.get("fitted", {}), dict(source.arguments)), {}
    if source.factory is data.images:
        dataset, image_files = load_prediction_images(file, preprocessing.get("fitted", {}))
        names = [str(path.relative_to(file) if file.is_dir() else path) for path in image_files]
        return dataset, None, {"file": np.array([name.encode(errors="replace").decode() for name in names])}
    is_idx_file = re.search(r"idx\d", file.name)
    x = read_idx(file) if is_idx_file else load_prediction_inputs(file, source.arguments.get("x", "x"))
    require_same_scaling(describe_leaf(x), trained_run.data_fingerprint or {"x": describe_leaf(x)}, file)
    if not source.is_builtin:  # The preprocessing function is available only from the source's dataset.
        dataset = load_dataset(trained_run.config, **preprocessing)
        return dataclasses.replace(dataset, train=(x, None)), None, {}
    has_pixels = x.dtype == np.uint8 and (x.ndim > 2 or source.factory is data.idx)
    x = x[..., None] if x.ndim == 3 and (has_pixels or source.factory is data.idx) else x
    classes = 2 if source.arguments.get("task", "classification") == "classification" else None
    return data.Dataset((x, None), classes=classes, preprocess=scale_pixels if has_pixels else None), None, {}


def _decode_outputs(outputs: np.ndarray, dataset: data.Dataset, loss_name: str) -> Columns:
    if not dataset.classes:
        values = outputs[..., 0] if outputs.ndim > 1 and outputs.shape[-1] == 1 else outputs
        if loss_name == "binary_cross_entropy":
            values = _compute_probabilities(values[..., None])[..., 1]
        return {"prediction": values}
    probabilities = _compute_probabilities(outputs[:, None] if outputs.ndim == 1 else outputs)
    labels = np.array(dataset.labels or range(probabilities.shape[-1]))
    if len(labels) != probabilities.shape[-1]:
        raise TensortreeError(f"the model has {probabilities.shape[-1]} outputs for {len(labels)} classes")
    return {
        "prediction": labels[probabilities.argmax(-1)],
        **{f"probability_{label}": probabilities[..., index] for index, label in enumerate(labels)},
    }


def _compute_probabilities(logits: np.ndarray) -> np.ndarray:
    """Return the softmax of `logits`. A single logit is the log-odds of the second of two classes."""
    logits = logits.astype(np.promote_types(logits.dtype, np.float32))
    logits = np.concatenate([np.zeros_like(logits), logits], -1) if logits.shape[-1] == 1 else logits
    exponentials = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(exponentials / exponentials.sum(-1, keepdims=True))


def _flatten_columns(columns: Columns) -> Columns:
    """Split a two-dimensional array into one CSV column for each index of its last axis."""
    flat_columns = {}
    for name, values in columns.items():
        if values.ndim == 1:
            flat_columns[name] = values
        elif values.ndim == 2 and len(columns) == 1:
            flat_columns |= {f"{name}_{index}": column for index, column in enumerate(values.T)}
        else:
            raise TensortreeError(
                f"{name} has the shape {values.shape}, which CSV cannot represent; set out to an .npz file"
            )
    return flat_columns
