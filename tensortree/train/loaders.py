"""Iterating over other libraries' loaders reproducibly: their epochs, seeds and saved state."""

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import NoneType
from typing import Any

import jax
import numpy as np

from tensortree.errors import TensortreeError
from tensortree.train.host_state import decode_host_state, encode_host_state, has_state_dict


@contextmanager
def open_loader(
    loader: Any, seed: list[int], epoch: int | None = None, state: Any = None
) -> Iterator[Iterator[Any]]:
    """Yield an iterator for one pass over `loader`, or for the rest of the pass that `state` was saved in.

    `epoch` is None in evaluation.
    """
    torch_data = sys.modules.get("torch.utils.data")
    if torch_data and isinstance(loader, torch_data.Dataset) and not hasattr(loader, "__iter__"):
        raise TensortreeError("a PyTorch Dataset gives single examples; wrap it in a DataLoader")
    if epoch is not None:
        for component in _list_components(loader):
            if hasattr(component, "set_epoch"):
                component.set_epoch(epoch)
    # These would draw from PyTorch's global generator, in an order that depends on threads and on resumes.
    # Evaluation must not advance a generator of the user's either, which the training loader may share.
    components = _list_random_components(loader) if epoch is None else _list_unseeded_components(loader)
    previous_generators = [
        None if _is_unseeded(component) else component.generator for component in components
    ]
    entropy = int(np.random.default_rng([*seed, jax.process_index()]).integers(2**63))
    generator = _get_generator_class()().manual_seed(entropy) if components else None
    for component in components:
        component.generator = generator
    try:
        if state is not None and has_state_dict(loader):
            loader.load_state_dict(decode_host_state(state))
        iterator: Any = (
            iter(loader) if hasattr(loader, "__iter__") else _iterate_by_index(loader, epoch is not None)
        )
        if state is not None and not has_state_dict(loader):
            iterator.set_state(decode_host_state(state))
        yield iterator
    finally:
        for component, previous in zip(components, previous_generators, strict=True):
            if component.generator is generator:  # the next fit may have replaced it already
                component.generator = previous


def get_loader_state(loader: Any, iterator: Any) -> Any:
    """Return the encoded state of a torchdata-style loader or a Grain-style iterator, or None."""
    try:
        if has_state_dict(loader):
            return encode_host_state(loader.state_dict())
        return encode_host_state(iterator.get_state()) if hasattr(iterator, "set_state") else None
    except (TensortreeError, NotImplementedError):  # a resumed run replays the loader instead
        return None


def has_independent_passes(loader: Any) -> bool:
    """Return whether each pass depends only on the seed, so that a resume need not replay earlier ones."""
    if isinstance(loader, list):
        return True
    # Workers are seeded from the loader's generator, whereas transforms in this process use global ones.
    has_workers = getattr(loader, "num_workers", 0) and not getattr(loader, "persistent_workers", True)
    samplers = [type(getattr(loader, name, None)) for name in ("sampler", "batch_sampler")]
    has_builtin_samplers = all(sampler.__module__.startswith("torch.") for sampler in samplers)
    generator_count = sum(hasattr(component, "generator") for component in _list_components(loader))
    return bool(
        has_workers and has_builtin_samplers and 0 < generator_count == len(_list_unseeded_components(loader))
    )


def is_shuffled(loader: Any) -> bool:
    """Return whether `loader` has one of PyTorch's random samplers."""
    return any("RandomSampler" in type(component).__name__ for component in _list_components(loader))


def _list_components(loader: Any) -> list[Any]:
    """Return `loader` with its samplers and its data set."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    components = [loader, batch_sampler, getattr(loader, "dataset", None)]
    components += [getattr(owner, "sampler", None) for owner in (loader, batch_sampler)]
    return list({id(component): component for component in components if component is not None}.values())


def _list_random_components(loader: Any) -> list[Any]:
    """Return a PyTorch `DataLoader` and those of its samplers that take a generator."""
    torch_data = sys.modules.get("torch.utils.data")
    if not torch_data or not isinstance(loader, torch_data.DataLoader) or has_state_dict(loader):
        return []
    return [
        component
        for component in _list_components(loader)
        if isinstance(component, torch_data.DataLoader | torch_data.Sampler)
        and isinstance(getattr(component, "generator", False), NoneType | sys.modules["torch"].Generator)
    ]


def _list_unseeded_components(loader: Any) -> list[Any]:
    return list(filter(_is_unseeded, _list_random_components(loader)))


def _is_unseeded(component: Any) -> bool:
    return isinstance(component.generator, NoneType | _get_generator_class())


@functools.cache
def _get_generator_class() -> Any:
    """Return a subclass of PyTorch's generator, which separates the trainer's generators from the user's."""
    return type("PassGenerator", (sys.modules["torch"].Generator,), {})


def _iterate_by_index(loader: Any, is_training: bool) -> Iterator[Any]:
    """Iterate as Keras does over a loader that has only `__len__` and `__getitem__`."""
    yield from (loader[index] for index in range(len(loader)))
    if is_training and hasattr(loader, "on_epoch_end"):
        loader.on_epoch_end()
