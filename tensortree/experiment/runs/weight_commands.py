"""Inspection and export of stored weights. Neither loads the run's config."""

from pathlib import Path

from tensortree import tree
from tensortree.checkpoint import export_weights, load_weights
from tensortree.checkpoint.reading import open_checkpoint
from tensortree.checkpoint.weights import is_weight_file
from tensortree.errors import TensortreeError
from tensortree.experiment.config.document import PathLike
from tensortree.experiment.config.weights import merge_weights, read_weights
from tensortree.experiment.run_directory import RunDirectory, require_replaceable
from tensortree.filesystem import parse_local_path
from tensortree.tree.printing import PreformattedText


def inspect(path: PathLike, *, which: str | None = None, select: str | None = None) -> str:
    """Return a summary of the tree in a checkpoint, a run directory or a weight file."""
    if not is_weight_file(Path(path)):
        checkpoint = open_checkpoint(path, which)
        return PreformattedText(f"{checkpoint.directory}\n{tree.summary(checkpoint.load(select=select))}")
    weights = load_weights(path)
    if select:
        selected = tree.flatten(tree.select(weights, select.replace(".", "/").strip("/") + "*"))
        weights = {name: leaf for name, leaf in selected.items() if leaf is not None}
    return PreformattedText(f"{path}\n{tree.summary(weights)}")


def export(run: PathLike, file: PathLike, *, which: str | None = None) -> None:
    """Write the weights and batch statistics that evaluation uses. The suffix of `file` sets the format."""
    weights, output_file = merge_weights(**read_weights(open_checkpoint(run, which))), parse_local_path(file)
    if output_file.resolve() in RunDirectory(run).list_reserved_files():
        raise TensortreeError(f"{file} belongs to the run directory; choose another path")
    require_replaceable(output_file, lambda: tree.flatten(load_weights(output_file)).keys() == weights.keys())
    export_weights(output_file, tree.unflatten(weights))
