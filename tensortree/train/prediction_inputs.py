"""The inputs that `predict` and `forward` accept, as batches without targets."""

from collections.abc import Iterator
from typing import Any

from tensortree.data.batches import Batch, as_batch, is_array_data, is_number_list
from tensortree.data.sequences import Buckets, pad
from tensortree.errors import TensortreeError
from tensortree.train.loaders import is_shuffled, open_loader
from tensortree.tree.leaves import PyTree


def create_input_batch(x: PyTree, mask: PyTree, takes_tuple: bool | None) -> Batch:
    """Return a batch of `x` and `mask`. `x` may be a whole batch, unless the model `takes_tuple` inputs."""
    is_pair = takes_tuple is False and isinstance(x, tuple | list) and len(x) in (2, 3)
    if is_pair and isinstance(x, list):  # arrays of one shape could as well be several batches of inputs
        is_pair = not is_number_list(x) and getattr(x[0], "shape", ())[1:] != getattr(x[1], "shape", ())[1:]
    if not (isinstance(x, Batch) or (is_pair and mask is None)):
        return Batch(x, None, mask)
    if mask is not None:
        raise TensortreeError("x is a Batch, which has its own mask; remove mask=")
    return Batch(*x)._replace(y=None, loss_weights=None)


def create_prediction_data(x: PyTree, mask: PyTree, takes_tuple: bool | None) -> Batch | Iterator[Batch]:
    """Return arrays or a loader for `x`, which is the model's input or any data that `fit` takes."""
    if is_array_data(x) or is_number_list(x) or (isinstance(x, list) and takes_tuple):
        return create_input_batch(x, mask, takes_tuple)
    if mask is not None:
        raise TensortreeError("x is a loader, whose batches have their own masks; remove mask=")
    if isinstance(x, Buckets):  # in the original order
        sequences, mask = pad(x.x)
        return Batch(sequences, None, mask)
    if is_shuffled(x):
        raise TensortreeError(
            "the loader shuffles, so predictions could not be matched to rows; use shuffle=False"
        )
    return _generate_input_batches(x)


def _generate_input_batches(loader: Any) -> Iterator[Batch]:
    with open_loader(loader, seed=[0]) as items:
        for item in items:
            fields = item if isinstance(item, tuple | list) else [item]
            yield as_batch(
                Batch(*fields)._replace(y=None, loss_weights=None)
                if len(fields) <= 3 or isinstance(item, Batch)
                else item
            )
