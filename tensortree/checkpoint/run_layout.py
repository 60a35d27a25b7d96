"""The layout of a run directory, whose checkpoints are `checkpoints/step-N`."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from tensortree.checkpoint import manifest
from tensortree.errors import TensortreeError, lookup_option
from tensortree.filesystem import parse_local_path, retry_on_change

METRICS_FILE = "metrics.jsonl"
TIMELINE_FILE = "timeline.jsonl"
CHECKPOINTS_DIRECTORY = "checkpoints"


def get_step_directory(run_directory: Path, step: int) -> Path:
    return run_directory / CHECKPOINTS_DIRECTORY / f"step-{step:08d}"


def list_saved_steps(run_directory: Path) -> list[int]:
    """Return the steps that have a checkpoint, in ascending order."""
    matches = (
        re.fullmatch(r"step-([0-9]{8,})", entry.name)
        for entry in (run_directory / CHECKPOINTS_DIRECTORY).glob("step-*")
    )
    return sorted(int(match[1]) for match in matches if match)


def read_with_retry[T](path: str | os.PathLike[str], which: str | None, read: Callable[[Path], T]) -> T:
    """Return `read(checkpoint_directory)`. If a writer replaces or prunes that checkpoint, start again."""
    root = parse_local_path(path)

    def list_files() -> list[Path]:
        step_files = root.glob(f"{CHECKPOINTS_DIRECTORY}/step-*/{manifest.FILE_NAME}")
        return [root / manifest.FILE_NAME, *root.glob("tensors-*"), *step_files]

    return retry_on_change(lambda: read(_select_checkpoint(root, which)), list_files)


def _select_checkpoint(path: Path, which: str | None) -> Path:
    if not path.exists():
        raise TensortreeError(f"{path} does not exist")
    if not (path / CHECKPOINTS_DIRECTORY).is_dir():
        if not (path / manifest.FILE_NAME).exists() and not any(path.glob("tensors-*.safetensors")):
            raise TensortreeError(
                f"{path} is not a checkpoint or a run directory with one: it has no {manifest.FILE_NAME}"
            )
        if which is not None:
            raise TensortreeError(
                f"{path} is a single checkpoint, so which={which!r} does not apply; pass the run directory"
            )
        return path
    steps = list_saved_steps(path)
    if not steps:
        raise TensortreeError(f"{path} has no checkpoint yet")
    last_directory = get_step_directory(path, steps[-1])
    if which and not lookup_option("checkpoint", which, {"last": False, "best": True}):
        return last_directory
    metadata = manifest.read_manifest(last_directory)["metadata"]
    has_best = isinstance(metadata.get("best_step"), int)
    if which and not has_best:
        raise TensortreeError(f"{path} has no best checkpoint, because no validation data has been evaluated")
    return (
        get_step_directory(path, metadata["best_step"])
        if has_best and (which or metadata.get("default") == "best")
        else last_directory
    )
