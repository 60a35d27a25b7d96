"""Check that an interrupted and resumed fit is bit-identical to an uninterrupted one.

Each of the three phases runs in a separate process with an empty compilation cache, so equality shows both
that training is deterministic across processes and that resuming is exact.
"""

import argparse
import contextlib
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import workloads
from processes import Process

STEPS, INTERRUPTED_STEP = 24, 7
DEFAULT_CASES = [
    *workloads.MAIN_WORKLOADS,
    *(f"{name},bfloat16" for name in workloads.GPU_WORKLOADS),
    "transformer-large,bfloat16,masked",
]


class InterruptionError(Exception):
    pass


def run_phase(case, phase, directory):
    import with_tensortree

    import tensortree as tt
    from tensortree.data.batches import compute_checksum

    def raise_interruption(state, record):
        raise InterruptionError

    name, *options = case.split(",")
    workload = workloads.ALL_WORKLOADS[name]
    data = workload.generate_data(8 * workload.batch_size)
    if "masked" in options:
        data += (
            np.arange(workload.context_length)
            < np.arange(len(data[0]))[:, None] + workload.context_length // 2,
        )
    precision = "bfloat16" if "bfloat16" in options else None
    trainer = tt.Trainer(with_tensortree.build_model(workload), "cross_entropy", precision=precision)
    with contextlib.suppress(InterruptionError):
        state, history = trainer.fit(
            trainer.init(data[0][:1]),
            data,
            batch_size=workload.batch_size,
            steps=STEPS,
            checkpoint=None if phase == "uninterrupted" else directory,
            callbacks=[tt.Callback(raise_interruption, INTERRUPTED_STEP)] * (phase == "interrupted"),
            progress=False,
        )
        print(json.dumps([compute_checksum(state), history]))


def is_resume_exact(case):
    with tempfile.TemporaryDirectory() as temporary_directory:

        def start_phase(phase):
            return Process(
                [Path(__file__).name, "--phase", phase, case, f"{temporary_directory}/run"],
                f"{temporary_directory}/{phase}",
            )

        uninterrupted_process = start_phase("uninterrupted")
        start_phase("interrupted").wait_for_exit()
        return start_phase("resumed").wait_for_exit()[0] == uninterrupted_process.wait_for_exit()[0]


def main():
    if sys.argv[1:2] == ["--phase"]:
        return run_phase(sys.argv[3], sys.argv[2], sys.argv[4])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=DEFAULT_CASES, help="WORKLOAD[,bfloat16][,masked]")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    with ThreadPoolExecutor(options.jobs) as pool:
        for case, is_identical in zip(options.cases, pool.map(is_resume_exact, options.cases), strict=True):
            print(f"{case}: {'identical' if is_identical else 'DIFFERENT'}", flush=True)


if __name__ == "__main__":
    main()
