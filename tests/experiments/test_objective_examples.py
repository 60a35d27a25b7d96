import importlib
import json
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from helpers import ROOT, get_leaf_bytes, write_idx_directory
from PIL import Image

import tensortree as tt

pytestmark = pytest.mark.slow

EXAMPLES_DIRECTORY = ROOT / "experiments" / "objectives"
IMAGE_SIDE, CLASS_COUNT = 8, 4


@pytest.fixture
def import_example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES_DIRECTORY)
    return importlib.import_module


@pytest.fixture
def images(tmp_path):
    """Write a data set to `tmp_path / "data"`, and return its images with values in [0, 1]."""
    return write_idx_directory(tmp_path / "data", size=256, side=IMAGE_SIDE)[0] / 255


def assert_samples_resemble_data(output_directory):
    """Each image of the data set has exactly one bright row, whose index is its class."""
    grid = np.asarray(Image.open(output_directory / "samples.png")) / 255
    samples = grid.reshape(8, IMAGE_SIDE, 8, IMAGE_SIDE).swapaxes(1, 2).reshape(64, IMAGE_SIDE, IMAGE_SIDE)
    is_bright = samples.mean(2) > 0.5
    is_valid = (is_bright.sum(1) == 1) & is_bright[:, :CLASS_COUNT].any(1)
    assert is_valid.mean() > 0.5
    assert is_bright[is_valid].any(0).sum() > 1


def list_checkpoints(output_directory):
    return sorted(output_directory.glob("checkpoints/step-*"))


def test_vae_beats_mean_image_baseline(import_example, images, tmp_path):
    scores = import_example("vae").run_example(tmp_path / "data", tmp_path / "run", steps=300)
    mean = images.mean(0)
    baseline_loss = -(images * np.log(mean) + (1 - images) * np.log(1 - mean)).sum((1, 2)).mean()
    assert scores["baseline_loss"] == pytest.approx(baseline_loss)
    assert scores["loss"] < 0.8 * baseline_loss
    assert scores["kl"] > np.log(CLASS_COUNT)  # the information needed to encode the class
    assert scores["loss"] == pytest.approx(scores["reconstruction"] + scores["kl"], rel=1e-5)
    assert_samples_resemble_data(tmp_path / "run")


def test_diffusion_beats_per_pixel_linear_baseline(import_example, images, tmp_path):
    scores = import_example("diffusion").run_example(tmp_path / "data", tmp_path / "run", steps=120)
    # The error of the optimal affine estimate of each pixel's noise from that noisy pixel and the time.
    angles = np.linspace(0, np.pi / 2, 1000)[:, None, None]
    signal_variance = np.cos(angles) ** 2 * (2 * images).var(0)
    baseline_loss = (signal_variance / (signal_variance + np.sin(angles) ** 2)).mean()
    assert scores["noise_loss"] < 0.7 * baseline_loss
    assert_samples_resemble_data(tmp_path / "run")


@pytest.mark.usefixtures("images")
def test_student_agrees_with_teacher(import_example, tmp_path):
    scores = import_example("distillation").run_example(tmp_path / "data", tmp_path / "run", steps=30)
    assert scores["teacher"]["accuracy"] > 0.95
    assert scores["student"]["agreement"] > 0.95


def test_lbfgs_reduces_error_against_analytic_solution(import_example, tmp_path):
    scores = import_example("pinn").run_example(tmp_path, steps=600)
    assert scores["lbfgs"]["max_error"] < min(0.01, scores["adam"]["max_error"] / 10)


@pytest.mark.usefixtures("images")
def test_gan_resumes_exactly_after_sigkill(tmp_path):
    steps, expected_directory, resumed_directory = 600, tmp_path / "uninterrupted", tmp_path / "resumed"
    command = [sys.executable, EXAMPLES_DIRECTORY / "gan.py", f"--steps={steps}", tmp_path / "data"]
    subprocess.run([*command, expected_directory], check=True)

    with subprocess.Popen([*command, resumed_directory]) as process:
        while process.poll() is None and not list_checkpoints(resumed_directory):
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    saved_step = int(tt.load(resumed_directory, select="step"))
    assert 0 < saved_step < steps

    resumed = subprocess.run([*command, resumed_directory], capture_output=True, text=True)
    assert resumed.returncode == 0, resumed.stderr
    # A restart from step 0 would give the same bits too.
    assert f"resuming from the checkpoint at step {saved_step}\n" in resumed.stderr
    assert get_leaf_bytes(tt.load(resumed_directory)) == get_leaf_bytes(tt.load(expected_directory))
    assert json.loads(resumed.stdout) == json.loads((expected_directory / "scores.json").read_text())
    assert_samples_resemble_data(resumed_directory)
