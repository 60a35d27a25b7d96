"""The JAX device settings of a config."""

import contextlib
from collections.abc import Iterator
from typing import Literal

import jax

from tensortree.errors import TensortreeError

type Device = Literal["auto", "cpu", "gpu", "tpu"]


@contextlib.contextmanager
def use_device(device: Device = "auto", precision: str | None = None) -> Iterator[None]:
    """Set JAX's default device, and enable 64-bit types for `precision="float64"`, within the context."""
    settings: dict[str, object] = {"jax_enable_x64": True} if precision == "float64" else {}
    if device != "auto":
        try:
            settings["jax_default_device"] = jax.local_devices(backend=device)[0]
        except RuntimeError:
            hint = " An NVIDIA GPU requires the extra `cuda`: pip install 'jax[cuda13]'" * (device == "gpu")
            raise TensortreeError(
                f"device={device}: JAX sees no {device.upper()}; its default backend is "
                f"{jax.default_backend()}. Set device=auto to use that backend.{hint}"
            ) from None
    # JAX's context managers are thread-local, so they would not apply to the prefetch and save threads.
    previous_settings = {name: jax.config.values[name] for name in settings}
    try:
        _update_jax_config(settings)
        yield
    finally:
        _update_jax_config(previous_settings)


def _update_jax_config(settings: dict[str, object]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
