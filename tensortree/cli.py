"""The command-line interface. Commands import lazily, so that `--help` does not import JAX."""

import atexit
import contextlib
import gc
import io
import json
import os
import re
import shlex
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from tensortree.errors import TensortreeError

app = typer.Typer(
    help="Train parameter trees on JAX.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

RunArgument = Annotated[Path, typer.Argument(help="A run directory.")]
OverridesArgument = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY.SUB=VALUE]...", help="Config overrides.")
]
DataOverridesArgument = Annotated[
    list[str] | None, typer.Argument(metavar="[data.KEY=VALUE]...", help="Overrides of the file format.")
]
QuietOption = Annotated[bool, typer.Option("--quiet", help="Print only errors.")]
TrustCodeOption = Annotated[
    bool, typer.Option("--trust-code", help="Run the code of a run or sweep that you did not train.")
]
CoordinatorOption = Annotated[str | None, typer.Option(help="HOST:PORT of process 0 in a multi-process run.")]
ProcessCountOption = Annotated[int | None, typer.Option(help="The number of processes.")]
ProcessIdOption = Annotated[int | None, typer.Option(help="The zero-based index of this process.")]
SlurmOption = Annotated[
    bool, typer.Option("--slurm", help="Read --coordinator, --processes and --process-id from Slurm.")
]
CheckpointOption = Annotated[
    str | None,
    typer.Option(help="The checkpoint: last or best. Default: best with early stopping, or else last."),
]


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(", ".join(f"{name} {version(name)}" for name in ("tensortree", "jax", "optax")))
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command("train")
def train_model(
    config: Annotated[Path, typer.Argument(help="A YAML config.")],
    overrides: OverridesArgument = None,
    out: Annotated[
        Path | None, typer.Option(help="A new or empty run directory. Default: a new one in runs/.")
    ] = None,
    quiet: QuietOption = False,
    trust_code: TrustCodeOption = False,
    coordinator: CoordinatorOption = None,
    processes: ProcessCountOption = None,
    process_id: ProcessIdOption = None,
    slurm: SlurmOption = False,
) -> None:
    """Train, evaluate and save a model."""
    with _pause_garbage_collection():
        from tensortree import configure, experiment

    configure(coordinator=coordinator, processes=processes, process_id=process_id, slurm=slurm)
    experiment.run(config, out, overrides or (), quiet=quiet, trust_code=trust_code)


@app.command("resume")
def resume_training(
    run: RunArgument,
    overrides: OverridesArgument = None,
    quiet: QuietOption = False,
    trust_code: TrustCodeOption = False,
    coordinator: CoordinatorOption = None,
    processes: ProcessCountOption = None,
    process_id: ProcessIdOption = None,
    slurm: SlurmOption = False,
) -> None:
    """Resume a run from its newest valid checkpoint, or resume a sweep."""
    from tensortree import configure, experiment
    from tensortree.experiment.sweep_directory import SweepDirectory

    configure(coordinator=coordinator, processes=processes, process_id=process_id, slurm=slurm)
    if not SweepDirectory(run).has_plan():
        experiment.resume(run, overrides or (), quiet=quiet, trust_code=trust_code)
    elif overrides:
        raise TensortreeError(
            "a sweep cannot be resumed with overrides. To change a trial, resume its directory."
        )
    else:
        experiment.resume_sweep(run, quiet=quiet, trust_code=trust_code)


@app.command("sweep")
def run_sweep(
    config: Annotated[Path, typer.Argument(help="A YAML config.")],
    values: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY.SUB=A,B,C]...", help="The values to sweep over.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The sweep directory. Default: a new one in runs/.")
    ] = None,
    quiet: QuietOption = False,
    trust_code: TrustCodeOption = False,
) -> None:
    """Train every combination of the given values, and rank the runs."""
    with _pause_garbage_collection():
        from tensortree import experiment, settings

    settings.disable_async_dispatch()
    experiment.sweep(config, values or (), out, quiet=quiet, trust_code=trust_code)


@app.command("report")
def write_report(
    runs: Annotated[list[Path], typer.Argument(help="Run or sweep directories.")],
    out: Annotated[Path, typer.Option(help="The output HTML file.")] = Path("report.html"),
) -> None:
    """Write one HTML page that compares runs."""
    from tensortree import experiment

    print(experiment.report(runs, out))


@app.command("eval")
def evaluate_run(
    run: RunArgument,
    file: Annotated[Path | None, typer.Argument(help="A data file of the run's data type.")] = None,
    overrides: DataOverridesArgument = None,
    which: CheckpointOption = None,
    trust_code: TrustCodeOption = False,
) -> None:
    """Evaluate a run's model, and print the metrics as JSON."""
    from tensortree import experiment

    if file and "=" in str(file) and not file.exists():
        file, overrides = None, [str(file), *(overrides or ())]
    print(
        json.dumps(
            experiment.evaluate(run, file, overrides or (), which=which, trust_code=trust_code), indent=2
        )
    )


@app.command("predict")
def write_predictions(
    run: RunArgument,
    file: Annotated[Path, typer.Argument(help="A table, an image, a directory of images, or arrays.")],
    overrides: DataOverridesArgument = None,
    out: Annotated[Path | None, typer.Option(help="A .csv or .npz file. Default: CSV on stdout.")] = None,
    which: CheckpointOption = None,
    trust_code: TrustCodeOption = False,
) -> None:
    """Predict with a run's model."""
    from tensortree import experiment

    with tempfile.TemporaryDirectory() as temporary_directory:
        output_file = out or Path(temporary_directory, "predictions.csv")
        experiment.predict(run, file, overrides or (), out=output_file, which=which, trust_code=trust_code)
        if not out:
            with output_file.open(encoding="utf-8", newline="") as lines:
                sys.stdout.writelines(map(_sanitize_output, lines))


@app.command("sample")
def sample_text(
    run: RunArgument,
    overrides: OverridesArgument = None,
    prompt: Annotated[str, typer.Option(help="The text to continue.")] = "",
    length: Annotated[int, typer.Option(help="The number of characters to generate.")] = 500,
    temperature: Annotated[float, typer.Option(help="The sampling temperature; 0 is greedy decoding.")] = 0.8,
    top_k: Annotated[
        int | None, typer.Option(help="Sample from only the k most probable characters.")
    ] = None,
    seed: Annotated[int, typer.Option(help="The seed of the random number generator.")] = 0,
    which: CheckpointOption = None,
    trust_code: TrustCodeOption = False,
) -> None:
    """Generate text with a run that was trained on text."""
    from tensortree import experiment

    text = experiment.sample(
        run,
        prompt,
        length,
        which=which,
        overrides=overrides or (),
        trust_code=trust_code,
        temperature=temperature,
        top_k=top_k,
        seed=seed,
    )
    print(_sanitize_output(text))


@app.command("inspect")
def inspect_weights(
    path: Annotated[Path, typer.Argument(help="A run directory, a checkpoint or a weight file.")],
    select: Annotated[str | None, typer.Option(help="The path of one subtree, such as params.")] = None,
    which: CheckpointOption = None,
) -> None:
    """Print the tree of a run, a checkpoint or a weight file."""
    from tensortree import experiment

    print(experiment.inspect(path, which=which, select=select))


@app.command("export")
def export_weights(
    run: RunArgument,
    file: Annotated[Path, typer.Argument(help="A .safetensors, .npz or .json file.")],
    which: CheckpointOption = None,
) -> None:
    """Export a run's weights to a file."""
    from tensortree import experiment

    experiment.export(run, file, which=which)


@app.command("init")
def generate_config(
    file: Annotated[Path, typer.Argument(help="A table, a text file, a directory of images, or arrays.")],
    overrides: DataOverridesArgument = None,
    target: Annotated[str | None, typer.Option(help="The target column of a table.")] = None,
    drop: Annotated[list[str] | None, typer.Option(help="A column to exclude. Can be repeated.")] = None,
    out: Annotated[Path | None, typer.Option(help="The output config file. Default: STEM.yaml.")] = None,
) -> None:
    """Generate an initial config for a dataset."""
    from tensortree import experiment

    drop_overrides = [f"data.drop={json.dumps(drop, ensure_ascii=False)}"] if drop else []
    output_file = experiment.init(file, out, [*(overrides or ()), *drop_overrides], target=target)
    print(_sanitize_output(output_file.read_text(encoding="utf-8")))
    print(f"# Written. Train it with: tensortree train {shlex.quote(str(output_file))}")


@contextlib.contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Disable the garbage collector, whose scans take a seventh of the time to import JAX."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


def _sanitize_output(text: str) -> str:
    """Replace control characters if stdout is a terminal, which would interpret them as escape codes."""
    if not sys.stdout.isatty():
        return text
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\N{REPLACEMENT CHARACTER}", text)


def _configure_encoding() -> None:
    """Make arguments, file names and output work in any locale. Redirected output is always UTF-8."""
    if sys.getfilesystemencoding() == "ascii" and not sys.flags.utf8_mode:
        # Only a new interpreter can change the encoding of arguments and file names.
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")


def main() -> None:
    """Run the CLI, and print input errors without a traceback."""
    _configure_encoding()
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    atexit.register(gc.freeze)  # This skips the final garbage collection of JAX's objects.
    try:
        app(prog_name="tensortree")
    except (TensortreeError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        if "jax" in sys.modules:
            from tensortree.settings import abort_distributed_process

            abort_distributed_process()
        sys.exit(1)
