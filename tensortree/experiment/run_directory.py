"""The files that the runner writes to a run directory. `Trainer.fit` adds metrics and checkpoints."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from tensortree.checkpoint import manifest
from tensortree.checkpoint.reading import open_checkpoint
from tensortree.checkpoint.run_layout import (
    CHECKPOINTS_DIRECTORY,
    TIMELINE_FILE,
    list_saved_steps,
)
from tensortree.data import Dataset
from tensortree.errors import TensortreeError
from tensortree.experiment.config.code_snapshot import read_snapshot, write_snapshot
from tensortree.experiment.config.config import Config, parse_config
from tensortree.experiment.config.document import (
    ConfigSource,
    Document,
    JsonObject,
    Overrides,
    PathLike,
    flatten_config,
)
from tensortree.experiment.config.fingerprint import RunFingerprint, can_change_on_resume, format_changes
from tensortree.experiment.config.resolution import ResolvedConfig
from tensortree.experiment.config.trust import (
    ImportPolicy,
    compute_digest,
    record_trust,
    select_import_policy,
)
from tensortree.experiment.config.user_modules import (
    UserCode,
)
from tensortree.experiment.config.yaml_format import format_yaml
from tensortree.filesystem import STAGING_PREFIX, parse_local_path, replace_atomically, write_file_atomically
from tensortree.train.json_lines import append_json_line, format_json

SWEEP_PLAN_FILE = "sweep.json"


type Summary = JsonObject


class RunDirectory:
    """The paths of one run, and the methods that read and write them. The file names are a stored format."""

    def __init__(self, path: PathLike) -> None:
        self.path = parse_local_path(path)
        self.config_file = self.path / "config.yaml"
        self.summary_file = self.path / "summary.json"
        self.vocabulary_file = self.path / "vocabulary.json"
        self.preprocessing_file = self.path / "preprocessing.json"
        self.outcomes_file = self.path / "outcomes.json"
        self.overrides_file = self.path / "overrides.jsonl"
        self.fingerprint_file = self.path / "fingerprint.json"
        self.code_directory = self.path / "code_snapshot"
        self.report_file = self.path / "report.html"
        self.tensorboard_directory = self.path / "tensorboard"

    @classmethod
    def find_unused_directory(cls, name: str) -> Self:
        """Return the first default directory for `name` that does not exist."""
        return cls(next(path for path in generate_default_paths(name) if not path.exists()))

    def require_unused_directory(self) -> None:
        """Raise if the path is a file or a directory that contains data."""
        # A run that was killed before it wrote its config leaves only these files and an empty directory.
        entries = [*self.path.glob("*"), *self.path.glob(f"{CHECKPOINTS_DIRECTORY}/[!.]*")]
        has_data = any(
            entry.name not in (CHECKPOINTS_DIRECTORY, self.fingerprint_file.name)
            and not entry.name.startswith(STAGING_PREFIX)
            for entry in entries
        )
        if has_data or self.path.is_file():
            hint = f", or resume it: tensortree resume {self.path}" if self.config_file.exists() else ""
            raise TensortreeError(
                f"{self.path} already exists and is never overwritten. Choose another directory{hint}"
            )

    def read_config(self, overrides: Overrides = (), trust_code: bool = False) -> Config:
        """Load the stored config with `overrides`, and with the stored user code unless they set `code`."""
        if (self.path / SWEEP_PLAN_FILE).is_file():
            raise TensortreeError(
                f"{self.path} is a sweep directory. Pass one of its trials; its summary.json ranks them."
            )
        if self.path.is_file():
            raise TensortreeError(f"{self.path} is a file, but the first argument must be a run directory")
        if not self.config_file.is_file():
            raise TensortreeError(
                f"{self.path} is not a run directory: it has no {self.config_file.name}. Pass the output "
                "directory of train; if train was interrupted before its first step, run it again."
            )
        values = Document(self.config_file).values
        edits = self.find_config_edits(values)
        self.reject_config_edits({key: edit for key, edit in edits.items() if not can_change_on_resume(key)})
        files = read_snapshot(self.code_directory, values)
        policy = select_import_policy(self.path, values, files, trust_code)

        def parse_document(overrides: Overrides) -> Config:
            document = Document(self.config_file, overrides)
            uses_stored_code = not policy.untrusted_path and not document.get_section_overrides("code")
            return parse_config(document, UserCode(files if uses_stored_code else {}), policy)

        config, fingerprint = parse_document(overrides), self.read_fingerprint()
        if fingerprint and (
            deleted := flatten_config(fingerprint.config).keys() - flatten_config(values).keys()
        ):
            # A deleted key takes its default, which is a change unless the run was trained with that value.
            edits = fingerprint.find_config_edits(parse_document(()).to_json())
            self.reject_config_edits(
                {k: edits[k] for k in edits if k in deleted and not can_change_on_resume(k)}
            )
        return config

    def trust_stored_code(self) -> None:
        """Record the stored config and its code as trusted by this user."""
        values = Document(self.config_file).values
        record_trust(values, read_snapshot(self.code_directory, values))

    def find_config_edits(self, values: JsonObject | None = None) -> JsonObject:
        """Return the changes in `config.yaml`, whose parsed form is `values`, since the runner wrote it."""
        if not (fingerprint := self.read_fingerprint()):
            return {}
        return fingerprint.find_config_edits(values or Document(self.config_file).values)

    def reject_config_edits(self, edits: JsonObject) -> None:
        """Raise if there are any `edits`."""
        if edits:
            raise TensortreeError(
                f"{self.config_file} was edited after training: {format_changes(edits)}. Undo the edit; to "
                "train with other values, start a new run."
            )

    def read_fingerprint(self) -> RunFingerprint | None:
        """Return the fingerprint, or None if the run has no checkpoint yet or predates fingerprints."""
        if not self.fingerprint_file.exists() or not list_saved_steps(self.path):
            return None
        try:
            return RunFingerprint.from_json(json.loads(self.fingerprint_file.read_bytes()))
        except (ValueError, RecursionError):
            raise TensortreeError(
                f"{self.fingerprint_file} is corrupt. Restore it, or delete it to skip change detection."
            ) from None

    def read_last_metadata(self) -> JsonObject:
        """Return the metadata that `Trainer.fit` stored with the newest checkpoint."""
        return dict(open_checkpoint(self.path, "last").manifest["metadata"])

    def read_summary(self) -> Summary:
        """Return the summary of a finished run, or an empty dict."""
        return parse_json_object(self.summary_file.read_bytes()) if self.summary_file.is_file() else {}

    def write_inputs(
        self, config: ResolvedConfig, dataset: Dataset, splits: dict[str, str], probe: JsonObject
    ) -> RunFingerprint:
        """Write the config, the code, the preprocessing, and a fingerprint with `splits` and `probe`."""
        values = config.to_json()
        texts = {
            self.vocabulary_file: format_json(list(dataset.vocabulary)) if dataset.vocabulary else None,
            self.preprocessing_file: None
            if dataset.fitted is None
            else format_json(dataset.fitted, indent=1),
        }
        digests = {file.name: compute_digest(json.loads(text)) for file, text in texts.items() if text}
        fingerprint = RunFingerprint(values, digests, splits, dataset.classes, probe)
        if config.references or config.code_directories:
            record_trust(values, config.code.files)
        self.write_fingerprint(fingerprint)
        write_file_atomically(self.config_file, format_yaml(values).encode())
        for file, text in texts.items():
            if text:
                write_file_atomically(file, text.encode())
        self.write_code(config)
        return fingerprint

    def write_fingerprint(self, fingerprint: RunFingerprint) -> None:
        """Write `fingerprint.json` atomically."""
        write_file_atomically(self.fingerprint_file, json.dumps(fingerprint.to_json()).encode())

    def write_code(self, config: Config) -> None:
        """Store the user modules that `config` has imported so far."""
        write_snapshot(self.code_directory, config.to_json(), config.code.files)

    def read_preprocessing(self) -> JsonObject:
        """Return the stored `vocabulary` and `fitted` preprocessing, as arguments for the data source."""
        stored_arguments: list[tuple[str, Path, Callable[[Any], object]]] = [
            ("vocabulary", self.vocabulary_file, "".join),
            ("fitted", self.preprocessing_file, dict),
        ]
        arguments, fingerprint = {}, self.read_fingerprint()
        for name, file, convert in stored_arguments:
            digest = None
            try:
                if file.exists():
                    values = json.loads(file.read_bytes())
                    arguments[name], digest = convert(values), compute_digest(values)
            except (ValueError, TypeError, RecursionError) as error:
                raise TensortreeError(f"{file} is corrupt: {error}") from None
            if fingerprint and fingerprint.preprocessing.get(file.name) != digest:
                raise TensortreeError(
                    f"{file} was edited or deleted after training, and the weights are valid only with the "
                    "original. Restore it, or start a new run."
                )
        return arguments

    def list_reserved_files(self) -> set[Path]:
        """Return the absolute paths that an export must not write, whether or not they exist."""
        files = [
            self.summary_file,
            self.vocabulary_file,
            self.preprocessing_file,
            self.outcomes_file,
            self.fingerprint_file,
            self.path / manifest.FILE_NAME,
            *self.path.glob(f"{CHECKPOINTS_DIRECTORY}/*/*"),
        ]
        return {file.resolve() for file in files}

    def append_timeline_record(self, record: JsonObject) -> None:
        """Append `record` to `timeline.jsonl`."""
        append_json_line(self.path / TIMELINE_FILE, record)

    def write_results(self, summary: Summary, outcomes: JsonObject) -> None:
        """Write `outcomes.json`, and then `summary.json`, which marks the run as finished."""
        with replace_atomically(self.outcomes_file, durable=False) as staging_file:
            staging_file.write_bytes(format_json(outcomes).encode())
        write_file_atomically(self.summary_file, format_json(summary, indent=2).encode())

    def record_overrides(self, step: int, changes: JsonObject) -> None:
        """Log the config `changes` of a resume at `step`, and delete the results that they invalidate."""
        append_json_line(self.overrides_file, {"step": step, "changes": changes})
        for file in (self.summary_file, self.outcomes_file, self.report_file):
            file.unlink(missing_ok=True)


def select_source_policy(source: ConfigSource, trust_code: bool) -> ImportPolicy:
    """Return the import policy for a config to train, which is restricted if a run or a sweep stores it."""
    if isinstance(source, Mapping):
        return ImportPolicy()
    file = Path(source)
    marker = {"config.yaml": TIMELINE_FILE, "best.yaml": SWEEP_PLAN_FILE}.get(file.name)
    if not marker or not file.with_name(marker).exists():
        return ImportPolicy()
    return select_import_policy(file.parent, Document(file).values, {}, trust_code)


def parse_json_object(content: bytes) -> JsonObject:
    """Return an empty dict for invalid content, such as a line that a killed process truncated."""
    try:
        value = json.loads(content)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def require_replaceable(file: Path, is_previous_output: Callable[[], bool]) -> None:
    """Raise unless `file` is missing, empty or a previous output of the same command."""
    with contextlib.suppress(ValueError):  # A file that cannot be parsed is not a previous output.
        if not file.is_file() or not file.stat().st_size or is_previous_output():
            return
    raise TensortreeError(
        f"{file} exists and is not a previous output of this command. Choose another path, or delete it."
    )


def generate_default_paths(name: str) -> Iterator[Path]:
    """Yield `runs/NAME`, `runs/NAME-2`, `runs/NAME-3` and so on."""
    yield Path("runs", name)
    yield from (Path("runs", f"{name}-{number}") for number in itertools.count(2))
