"""Concurrent training of a sweep's trials."""

import itertools
import json
import os
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from tensortree.data import Dataset
from tensortree.data.batches import is_array_data
from tensortree.data.read_cache import use_read_cache
from tensortree.errors import DivergenceError, TensortreeError
from tensortree.experiment.config.components import serialize_components
from tensortree.experiment.config.document import JsonObject
from tensortree.experiment.run_directory import Summary
from tensortree.experiment.runs.assembly import TrainingSetup, build_setup
from tensortree.experiment.runs.runner import RunExecutor
from tensortree.experiment.sweeps.compilation_groups import CompilationGroups
from tensortree.train.interrupts import InterruptHandler
from tensortree.train.progress import format_scores
from tensortree.tree.leaves import count_bytes
from tensortree.tree.printing import escape_control_characters

MAX_SINGLE_CORE_STATE_BYTES = 64 * 2**20


class WorkerPool:
    """Threads that train trials. A small trial uses one CPU core, which is measurably faster than vmap.

    `resolved_configs` receives the stored form of each trial's config, by trial name, when the trial ends.
    """

    def __init__(self, executors: list[RunExecutor], metric_name: str, quiet: bool) -> None:
        self.resolved_configs: dict[str, JsonObject] = {}
        self._executors, self._metric_name, self._quiet = executors, metric_name, quiet
        self._compilation_groups = CompilationGroups([executor.config for executor in executors])
        self._worker_count = min(os.cpu_count() or 1, _count_cpu_devices())
        self._setup_lock = threading.Lock()
        self._core_semaphore = threading.Semaphore(self._worker_count)
        self._read_cache: dict[Any, Any] = {}
        self._cached_dataset: tuple[str, Dataset] | None = None
        self._failures: dict[str, str] = {}
        self._interrupts = InterruptHandler(for_other_threads=True)

    def train_trials(self) -> dict[str, str]:
        """Train all trials, and return each failed trial's error. Divergence is a result, not a failure."""
        with self._interrupts:
            for _, group in itertools.groupby(
                sorted(self._executors, key=_get_environment_key), _get_environment_key
            ):
                executors = sorted(group, key=_get_dataset_key)
                with executors[0].config.use_environment(), ThreadPoolExecutor(self._worker_count) as pool:
                    list(pool.map(self._run_trial, executors))
        return dict(sorted(self._failures.items()))

    def _run_trial(self, executor: RunExecutor) -> None:
        """Train one trial, and record its error instead of raising it."""
        name = executor.directory.path.name
        try:
            status = format_scores(self._train_trial(executor)["validation"])
        except DivergenceError as error:
            status = f"diverged at step {error.step}"
        except (TensortreeError, OSError) as error:
            self._failures[name], status = str(error), "failed"
        except Exception as error:  # An error in user code needs its traceback.
            traceback.print_exc()
            self._failures[name], status = repr(error), "failed"
        if not self._quiet:
            print(escape_control_characters(f"{name}: {status}"), file=sys.stderr, flush=True)

    def _train_trial(self, executor: RunExecutor) -> Summary:
        with self._setup_lock:
            self._interrupts.raise_if_interrupted()
            setup = build_setup(
                executor.config, self._load_dataset(executor), self._compilation_groups.get_trainer
            )
            score_names = setup.config.list_score_names() or [self._metric_name]
            if setup.dataset.validation is None or self._metric_name not in score_names:
                raise TensortreeError(
                    f"the sweep ranks by validation {self._metric_name}, which this config does not compute"
                )
            core_count = 1 if _can_run_concurrently(setup) else self._worker_count
            for _ in range(core_count):
                self._core_semaphore.acquire()
        try:
            self._interrupts.raise_if_interrupted()
            return executor.train_model(setup, quiet=True)
        finally:
            self._core_semaphore.release(core_count)
            self.resolved_configs[executor.directory.path.name] = setup.config.to_json()

    def _load_dataset(self, executor: RunExecutor) -> Dataset:
        if executor.has_checkpoint:  # Its stored split can differ from a new trial's.
            return executor.load_dataset()
        key, cached = _get_dataset_key(executor), self._cached_dataset
        # A loader is never reused, because its state, such as a shuffle order, would leak between trials.
        if cached and cached[0] == key and is_array_data(cached[1].train):
            return cached[1]
        with use_read_cache(self._read_cache):
            dataset = executor.load_dataset()
        self._cached_dataset = key, dataset
        return dataset


def _count_cpu_devices() -> int:
    try:
        return jax.local_device_count("cpu")
    except RuntimeError:  # JAX_PLATFORMS excludes the CPU, and trials on an accelerator run sequentially.
        return 1


def _get_environment_key(executor: RunExecutor) -> tuple[str, bool, int]:
    """Return the process-wide JAX settings and user modules, which concurrent trials must share."""
    settings, code = executor.config.top_level, executor.config.code
    return settings["device"], settings["precision"] == "float64", id(code) if code.files else 0


def _get_dataset_key(executor: RunExecutor) -> str:
    """Return a key that is equal for trials whose data sources receive equal arguments."""
    config = executor.config
    source = config.data.inject_arguments(
        seed=config.seed, batch_size=config.batch_size, **executor.preprocessing
    )
    return json.dumps(serialize_components([source, config.code_directories * (not source.is_builtin)]))


def _can_run_concurrently(setup: TrainingSetup) -> bool:
    """Return whether the trial needs only one core and calls no user code, which can be thread-unsafe."""
    uses_one_cpu = [device.platform for device in setup.trainer.devices] == ["cpu"]
    calls_user_code = setup.config.callback_factories or not setup.config.data.is_builtin
    return (
        uses_one_cpu
        and count_bytes(setup.state) <= MAX_SINGLE_CORE_STATE_BYTES
        and not setup.trainer.model.traits.prefers_data_parallelism
        and not calls_user_code
    )
