"""A benchmark subprocess, which either runs to completion or blocks between timed rounds."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


class Process:
    """A Python subprocess with tensortree's JAX cache settings and without GPU memory preallocation."""

    def __init__(self, arguments, cache_directory):
        environment = {
            "JAX_COMPILATION_CACHE_DIR": str(cache_directory),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
        self.arguments, self.start_time = list(map(str, arguments)), time.perf_counter()
        self.error_file = tempfile.TemporaryFile("w+")  # noqa: SIM115, it lives as long as the process
        self.process = subprocess.Popen(
            [sys.executable, *self.arguments],
            cwd=Path(__file__).resolve().parent,
            env=os.environ | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.error_file,
            text=True,
        )

    def read_result(self):
        return json.loads(self.process.stdout.readline() or self._exit_with_error())

    def time_round(self):
        print(file=self.process.stdin, flush=True)
        return self.read_result()

    def wait_for_exit(self):
        """Wait for the exit, and return the last output line and the elapsed seconds since the start."""
        output, _ = self.process.communicate()
        if self.process.returncode:
            self._exit_with_error()
        return output.rstrip().rpartition("\n")[2], time.perf_counter() - self.start_time

    def _exit_with_error(self):
        self.process.wait()
        self.error_file.seek(0)
        sys.exit(f"{self.arguments} failed:\n{self.error_file.read()}")
