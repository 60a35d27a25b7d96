import subprocess
import sys

import pytest
from helpers import ROOT

pytestmark = pytest.mark.slow


def run_script(script, *arguments):
    result = subprocess.run(
        [sys.executable, ROOT / "experiments" / script, *arguments], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_fault_study_resumes_exactly_and_detects_corruption():
    rows = [
        line.strip("| ").split(" | ")
        for line in run_script("faults/study.py", "--kills=6", "--damages=300").splitlines()[4:]
    ]
    assert sum(int(count) for _, result, count in rows if result == "identical") == 6
    assert (
        sum(int(count) for _, result, count in rows if result in ("rejected, file named", "loaded unchanged"))
        == 300
    )


def test_optimizer_study_reaches_expected_accuracy(tmp_path):
    output = run_script("five_rules/run.py", "--epochs=2", "--seeds=1", "--out", tmp_path / "curves.png")
    accuracies = [float(line.split("|")[-2].strip(" %")) for line in output.splitlines()[2:]]
    assert len(accuracies) == 5 and min(accuracies) > 85 and (tmp_path / "curves.png").stat().st_size


def test_reproducibility_study_reports_identical_results():
    assert run_script("benchmarks/reproducibility.py", "mlp-tiny") == "mlp-tiny: identical\n"


def test_benchmark_reports_ratio_of_step_times(tmp_path):
    options = "--tables", "wide", "--only", "mlp-tiny", "--rounds", "1", "--peers", "PyTorch"
    row = (
        run_script("benchmarks/run.py", *options, "--chart", tmp_path / "chart.png")
        .splitlines()[-1]
        .split(" | ")
    )
    tensortree_time, peer_time = float(row[1]), float(row[2].removesuffix(", PyTorch"))
    assert row[0] == "| mlp-tiny" and float(row[3]) == pytest.approx(peer_time / tensortree_time, rel=0.03)
