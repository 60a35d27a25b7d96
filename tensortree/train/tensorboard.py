"""Writing records as TensorBoard event files."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from tensortree.errors import TensortreeError
from tensortree.filesystem import parse_local_path
from tensortree.train.loop_state import Record
from tensortree.tree import flatten


def import_summary_writer() -> Any:
    try:
        from tensorboardX import SummaryWriter
    except ImportError:
        raise TensortreeError(
            "event files need tensorboardX, from the extra `tensorboard`. Run: pip install tensorboardX"
        ) from None
    return SummaryWriter


@contextlib.contextmanager
def open_event_writer(directory: str | os.PathLike[str], step: int) -> Iterator[Callable[[Record], None]]:
    """Yield a writer for the records after `step`. TensorBoard purges any that a killed run left there."""
    path = str(parse_local_path(directory).absolute())
    with import_summary_writer()(path, purge_step=step + 1, flush_secs=10) as writer:

        def write_record(record: Record) -> None:
            for name, value in flatten(record).items():
                if name != "step":
                    writer.add_scalar(name, value, record["step"])

        yield write_record
