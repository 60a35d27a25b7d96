"""Loading of a run's evaluation weights. The signature of `restore_weights` is the schema of `init`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from tensortree.checkpoint import load_weights
from tensortree.checkpoint.reading import Checkpoint, fill_template, open_checkpoint
from tensortree.checkpoint.weights import Globs, TransposeSpec, is_weight_file
from tensortree.errors import TensortreeError, prefix_errors
from tensortree.optim.evaluation_params import get_evaluation_params, has_evaluation_params
from tensortree.train import TrainState
from tensortree.train.state import merge_trees
from tensortree.tree import flatten, unflatten
from tensortree.tree.leaves import PyTree


def read_weights(checkpoint: Checkpoint) -> dict[str, PyTree]:
    """Return the `params` and `model_state` of a checkpoint that evaluation uses."""
    with prefix_errors(f"{checkpoint.directory} must contain a training state"):
        weights = {name: checkpoint.load(select=name) for name in ("params", "model_state")}
        extras = checkpoint.load(select="extras")
        if has_evaluation_params(
            path for file in checkpoint.manifest["files"].values() for path in file["arrays"]
        ):
            weights["params"] = get_evaluation_params(weights["params"], checkpoint.load(select="opt_state"))
    if extras.get("averaged_steps"):
        weights = merge_trees(extras["average"], weights)
    return weights


def restore_checkpoint_weights(
    state: TrainState, checkpoint: Checkpoint, partial: bool = False
) -> TrainState:
    """Return `state` with the evaluation weights of `checkpoint`."""
    template = {"params": state.params, "model_state": state.model_state}
    return state.replace(
        **fill_template(template, flatten(read_weights(checkpoint)), checkpoint.directory, partial)
    )


def merge_weights(params: PyTree, model_state: PyTree) -> dict[str, PyTree]:
    """Return the leaves of both trees in one dict by path, which is the layout of a weight file."""
    param_leaves, state_leaves = (
        {path: leaf for path, leaf in flatten(tree).items() if leaf is not None}
        for tree in (params, model_state)
    )
    if duplicates := sorted(param_leaves.keys() & state_leaves.keys()):
        raise TensortreeError(f"the path {duplicates[0]} is in both params and model_state; rename one leaf")
    return param_leaves | state_leaves


def restore_weights(
    state: TrainState,
    path: Path,
    which: Literal["last", "best"] | None = None,
    partial: bool = False,
    drop: Globs = (),
    transpose: TransposeSpec = (),
    rename: Mapping[str, str] | None = None,
) -> TrainState:
    """Return `state` with the weights of the run or weight file at `path`; its other fields are unchanged."""
    template = {"params": state.params, "model_state": state.model_state}
    if not is_weight_file(path):
        if drop or transpose or rename:
            raise TensortreeError(
                f"drop, transpose and rename require a weight file, but path is {path}; export the run first"
            )
        return restore_checkpoint_weights(state, open_checkpoint(path, which), partial)
    like = merge_weights(**template)
    loaded = load_weights(path, like=like, drop=drop, transpose=transpose, rename=rename, partial=partial)
    return state.replace(
        **{
            name: unflatten({p: loaded.get(p) for p in flatten(tree)}, tree)
            for name, tree in template.items()
        }
    )
