"""Text descriptions of the dataset, the optimizers and the devices, printed before training."""

import jax

from tensortree import optim, tree
from tensortree.data import Dataset
from tensortree.data.batches import as_batch, is_array_data
from tensortree.experiment.config.components import Component
from tensortree.optim.by_path import assign_patterns
from tensortree.train import Trainer
from tensortree.tree.leaves import PyTree, describe_leaf, is_inexact
from tensortree.tree.printing import escape_control_characters, format_table

MAX_ROWS = 30
MAX_LABELS = 8


def describe_dataset(dataset: Dataset) -> str:
    """Return the split sizes, the task and, for a table, the encoding of each column."""
    splits = {"training": dataset.train, **dataset.get_held_out_splits()}
    sizes = ", ".join(
        f"{as_batch(split).size:,} {name}" if is_array_data(split) else f"a loader of {name}"
        for name, split in splits.items()
    )
    task = f"{dataset.classes} classes" if dataset.classes else "regression"
    task += f": {_format_labels(dataset.labels)}" if dataset.labels else ""
    lines = [f"data: {sizes} examples; {task}"]
    if dataset.columns:
        # Excluded columns are listed beyond MAX_ROWS, because an exclusion can indicate a data error.
        rows = [
            [f"  {name}", role]
            for index, (name, role) in enumerate(dataset.columns.items())
            if index < MAX_ROWS or role.startswith("left out")
        ][: 2 * MAX_ROWS]
        lines.append(format_table(rows))
        if hidden_count := len(dataset.columns) - len(rows):
            lines.append(f"  and {hidden_count:,} more columns")
    return "\n".join(lines)


def describe_devices(trainer: Trainer) -> str:
    """Return a description such as `cpu` or `4 x gpu (NVIDIA H100) in 2 processes`."""
    device, device_count = trainer.devices[0], len(trainer.devices)
    prefix = f"{device_count} x " if device_count > 1 else ""
    hardware = f" ({device.device_kind})" if device.device_kind != device.platform else ""
    suffix = f" in {jax.process_count()} processes" if jax.process_count() > 1 else ""
    return f"{prefix}{device.platform}{hardware}{suffix}"


def format_optimizer_table(optimizer: Component, params: PyTree) -> str:
    """Return a table with the shape and the optimizer of each leaf."""
    leaves, descriptions = tree.flatten(params), describe_leaf_optimizers(optimizer, params)
    return format_table(
        [
            ["leaf", "shape", "optimizer"],
            *([path, describe_leaf(leaves[path]), descriptions[path]] for path in descriptions),
        ]
    )


def describe_leaf_optimizers(optimizer: Component, params: PyTree) -> dict[str, str]:
    """Return a description of each leaf's optimizer by path."""
    leaves = {path: leaf for path, leaf in tree.flatten(params).items() if leaf is not None}
    descriptions = _describe_optimizer(optimizer, leaves)
    return {
        path: descriptions[path] if is_inexact(leaves[path]) else "not trained"
        for path in tree.paths(params)
        if path in leaves
    }


def _describe_optimizer(optimizer: Component, leaves: dict[str, PyTree]) -> dict[str, str]:
    if optimizer.factory is not optim.per_path:
        rate = optimizer.arguments.get("learning_rate")
        suffix = f" on a {rate.type} schedule" if isinstance(rate, Component) else f" at {rate}"
        return dict.fromkeys(leaves, optimizer.type + ("" if rate is None else suffix))
    patterns = assign_patterns(optimizer.arguments["rules"], leaves)
    descriptions = {}
    for pattern, child in optimizer.arguments["rules"].items():
        matched_leaves = {path: leaves[path] for path in patterns if patterns[path] == pattern}
        for path, description in _describe_optimizer(child, matched_leaves).items():
            descriptions[path] = f"{description}, by {pattern!r}"
    return descriptions


def _format_labels(labels: list[str]) -> str:
    visible_labels = [escape_control_characters(label[:30]) for label in labels[:MAX_LABELS]]
    return ", ".join(visible_labels) + (", ..." if len(labels) > MAX_LABELS else "")
