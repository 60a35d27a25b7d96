"""Config-driven training: runs, sweeps and reports. No other package depends on configs."""

from tensortree.experiment.reports.page import report
from tensortree.experiment.runs.config_templates import init
from tensortree.experiment.runs.prediction import predict
from tensortree.experiment.runs.runner import resume, run
from tensortree.experiment.runs.sampling import sample
from tensortree.experiment.runs.trained_run import evaluate
from tensortree.experiment.runs.weight_commands import export, inspect
from tensortree.experiment.sweeps.runner import resume_sweep, sweep

__all__ = [
    "evaluate",
    "export",
    "init",
    "inspect",
    "predict",
    "report",
    "resume",
    "resume_sweep",
    "run",
    "sample",
    "sweep",
]
