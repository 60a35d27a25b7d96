"""What a run was trained with, as stored in `fingerprint.json`, and the changes that a resume allows."""

from dataclasses import dataclass

import pydantic

from tensortree.experiment.config.document import JsonObject, flatten_config

# A resume can change the keys with these prefixes, and the optimizer's hyperparameters.
_RESUME_OVERRIDE_PREFIXES = (
    "code",
    "device",
    "shard",
    "kernels",
    "deterministic",
    "checkpoint.",
    "data.path",
    "train.metrics",
    "train.epochs",
    "train.steps",
    "train.log_every",
    "train.patience",
    "train.accumulate",
    "train.callbacks",
    "train.tensorboard",
)


@dataclass(frozen=True)
class RunFingerprint:
    """The inputs of a run that its other files do not protect from edits."""

    config: JsonObject  # The values of config.yaml.
    preprocessing: dict[str, str]  # The digest of each preprocessing file's values, by file name.
    splits: dict[str, str]  # The dtype, shape and checksum of each held-out array.
    classes: int | None  # The number of classes in the data.
    probe: JsonObject  # The result of `probe.create_probe`.

    def to_json(self) -> JsonObject:
        return {
            "config": self.config,
            "preprocessing": self.preprocessing,
            "splits": self.splits,
            "classes": self.classes,
            "probe": self.probe,
        }

    @classmethod
    def from_json(cls, stored: object) -> "RunFingerprint":
        """Parse the result of `to_json`. Raise ValueError for anything else."""
        return pydantic.TypeAdapter(cls).validate_python(stored)

    def find_config_edits(self, values: JsonObject) -> JsonObject:
        """Return the keys of the config `values` that differ from the recorded ones, with both values."""
        old_values = flatten_config(self.config)
        return {
            key: {"from": old_values.get(key), "to": value}
            for key, value in flatten_config(values).items()
            if old_values.get(key) != value
        }


def can_change_on_resume(key: str) -> bool:
    """Return whether a resume can change the config value at the dotted `key`."""
    is_hyperparameter = key.startswith("optimizer.") and (
        not key.endswith(".type") or ".learning_rate." in key
    )
    return is_hyperparameter or key.startswith(_RESUME_OVERRIDE_PREFIXES)


def format_changes(changes: JsonObject) -> str:
    """Return text such as `seed (from 0 to 1)`."""
    return ", ".join(
        f"{key} (from {change['from']!r} to {change['to']!r})" for key, change in changes.items()
    )
