"""Benchmark tensortree against PyTorch, Flax + optax and Keras on JAX; print Markdown tables, plot a chart.

Each framework runs in a separate process, interleaved with the others for several rounds, and uses a GPU if
one is available.
"""

import argparse
import json
import os
import tempfile
from importlib.metadata import distributions
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np
import workloads
from processes import Process
from reporting import format_median_and_range, format_number, print_header, print_row

TENSORTREE, NONDETERMINISTIC = "tensortree", "tensortree, deterministic=False"
TORCH, COMPILED = "PyTorch", "PyTorch, compiled"
GRAPH, COMPILED_GRAPH = "PyTorch, graph", "PyTorch, graph + inductor"
FLAX, KERAS = "Flax + optax", "Keras on JAX"
SCRIPTS = {
    TENSORTREE: ["with_tensortree.py"],
    NONDETERMINISTIC: ["with_tensortree.py", "nondeterministic"],
    TORCH: ["with_torch.py"],
    COMPILED: ["with_torch.py", "compiled"],
    GRAPH: ["with_torch.py", "graph"],
    COMPILED_GRAPH: ["with_torch.py", "graph", "compiled"],
    FLAX: ["with_flax.py"],
    KERAS: ["with_keras.py"],
}
MATMUL_THROUGHPUT_SCRIPT = """
import jax, time
a, product, times = jax.numpy.ones((2048, 2048)), jax.jit(jax.numpy.matmul), []
for _ in range(30):
    start = time.perf_counter()
    product(a, a).block_until_ready()
    times.append(time.perf_counter() - start)
print(2048**3 / min(times), jax.default_backend(), jax.devices()[0].device_kind)
"""


def run_process(arguments, cache_directory):
    return Process(arguments, cache_directory).wait_for_exit()


class Benchmark:
    def __init__(self, options, temporary_directory):
        self.options, self.temporary_directory = options, temporary_directory
        self.ratios = {}  # the fastest peer's time divided by tensortree's
        output, _ = run_process(["-c", MATMUL_THROUGHPUT_SCRIPT], temporary_directory)
        rate, self.backend, kind = output.split(maxsplit=2)
        self.multiplications_per_second = float(rate)
        installed = {package.name.lower(): package.version for package in distributions()}
        versions = ", ".join(f"{name} {installed.get(name)}" for name in ["jax", "torch", "flax", "keras"])
        gigaflops = 2e-9 * self.multiplications_per_second
        print(f"{versions} on {kind}, {os.cpu_count()} cores. Matrix rate: {gigaflops:.0f} GFLOP/s.")

    def create_temporary_directory(self):
        return Path(tempfile.mkdtemp(dir=self.temporary_directory))

    def select_frameworks(self, peers):
        return [TENSORTREE, *(peer for peer in peers if peer in self.options.peers)]

    def start_process(self, framework, job, name, *options):
        script, *framework_options = SCRIPTS[framework]
        return Process([script, job, name, *framework_options, *options], self.create_temporary_directory())

    def compare_times(self, title, times):
        """Record the ratio for `title`. Return the fastest peer and the time and ratio cells."""
        peers = [framework for framework in times if framework not in (TENSORTREE, NONDETERMINISTIC)]
        peer = min(peers or [TENSORTREE], key=lambda framework: median(times[framework]))
        self.ratios[title] = median(times[peer]) / median(times[TENSORTREE])
        return peer, [
            format_median_and_range(times[TENSORTREE]),
            f"{format_median_and_range(times[peer])}, {peer}",
            f"{self.ratios[title]:.2f}",
        ]

    def compile_steps(self, cases):
        """Return each case's `{framework: (process, first result)}`, after each process's first step."""

        def start_case(name, peers, options):
            return (
                (framework, self.start_process(framework, "steps", name, *options))
                for framework in self.select_frameworks(peers)
            )

        def wait_for_first_steps(processes):
            return {framework: (process, process.read_result()) for framework, process in processes}

        if self.options.compile_in_parallel:
            processes_by_case = [list(start_case(*case)) for case in cases]
            return list(map(wait_for_first_steps, processes_by_case))
        return (wait_for_first_steps(start_case(*case)) for case in cases)

    def compare_steps(self, cases):
        """Print a row for each `(workload, peers, options)`. Paired cells show tensortree, then the peer."""
        cases = [case for case in cases if not self.options.only or case[0] in self.options.only]
        memory_key, memory_column = (
            ("peak_mb", "Peak MB") if self.backend == "cpu" else ("device_mb", "Device MB")
        )
        columns = [
            "First step, s",
            memory_column,
            "Of the matrix rate",
            "Predict ratio",
            "Others, ms (first step)",
        ]
        print_header("Workload", "Ours, ms a step", "Fastest peer", "Ratio", *columns)
        for (name, _, options), processes in zip(cases, self.compile_steps(cases), strict=True):
            title = name + ", bfloat16" * ("bfloat16" in options)
            times = {framework: [] for framework in processes}
            for _ in range(self.options.rounds):
                for framework, (process, _) in processes.items():
                    times[framework].append(process.time_round()["ms"])
            results = {
                framework: first_result | json.loads(process.wait_for_exit()[0])
                for framework, (process, first_result) in processes.items()
            }
            peer, cells = self.compare_times(title, times)
            paired_cells = [
                " / ".join(format_number(results[framework][key]) for framework in (TENSORTREE, peer))
                for key in ("first_s", memory_key)
            ]
            utilization = (
                workloads.ALL_WORKLOADS[name].count_multiplications()
                / self.multiplications_per_second
                / (median(times[TENSORTREE]) / 1e3)
            )
            tensortree_predict_ms, *peer_predict_ms = (
                result.get("predict_ms")
                for framework, result in results.items()
                if framework != NONDETERMINISTIC
            )
            predict_ratio = (
                f"{min(peer_predict_ms) / tensortree_predict_ms:.2f}"
                if tensortree_predict_ms and peer_predict_ms
                else ""
            )
            other_peers_cell = "; ".join(
                f"{framework} {format_number(median(times[framework]))} ({result['first_s']:.1f} s)"
                for framework, result in results.items()
                if framework not in (TENSORTREE, peer)
            )
            print_row(title, *cells, *paired_cells, f"{utilization:.0%}", predict_ratio, other_peers_cell)

    def run_main_table(self):
        self.compare_steps(
            (name, [TORCH, COMPILED, FLAX, KERAS], ["predict"]) for name in workloads.MAIN_WORKLOADS
        )
        if self.ratios.keys() >= workloads.MAIN_WORKLOADS.keys():
            mean_ratio = geometric_mean(self.ratios[name] for name in workloads.MAIN_WORKLOADS)
            print(f"\nGeometric mean: {mean_ratio:.2f}")

    def run_bfloat16_table(self):
        self.compare_steps((name, [TORCH], ["predict", "bfloat16"]) for name in workloads.MAIN_WORKLOADS)

    def run_trees_table(self):
        self.compare_steps(
            (name, [FLAX] if name.startswith("leaves") else [TORCH, FLAX], [])
            for name in workloads.TREE_WORKLOADS
        )

    def run_wide_table(self):
        self.compare_steps((name, [TORCH, FLAX], ["predict", "brief"]) for name in workloads.WIDE_WORKLOADS)

    def run_gpu_table(self):
        peers = [NONDETERMINISTIC, TORCH, GRAPH, COMPILED_GRAPH]
        self.compare_steps(
            [(name, [*peers, FLAX], ["brief"]) for name in workloads.MAIN_WORKLOADS]
            + [(name, peers, ["brief", "bfloat16"]) for name in workloads.GPU_WORKLOADS]
        )

    def run_gpu_wide_table(self):
        self.compare_steps((name, [GRAPH, COMPILED_GRAPH], ["brief"]) for name in workloads.WIDE_WORKLOADS)

    def run_sampling_table(self):
        print_header("1,000 tokens", "Ours, ms", "Fastest peer", "Ratio", "First call, s")
        for name in ("lstm", "transformer"):
            results = {framework: {} for framework in self.select_frameworks([TORCH, FLAX])}
            for framework in list(results) * self.options.rounds:
                for key, value in json.loads(
                    self.start_process(framework, "sample", name).wait_for_exit()[0]
                ).items():
                    results[framework].setdefault(key, []).append(value)
            peer, cells = self.compare_times(
                f"sampling, {name}", {framework: result["ms"] for framework, result in results.items()}
            )
            print_row(
                name,
                *cells,
                " / ".join(
                    format_number(median(results[framework]["first_s"])) for framework in (TENSORTREE, peer)
                ),
            )

    def compare_processes(self, title, cli_arguments, get_score, peers, warm_cache=False):
        """Time processes from start to exit, with an empty cache and optionally a warm cache."""
        titles = [title, *[f"{title}, warm cache"] * warm_cache]
        times = {name: {framework: [] for framework in self.select_frameworks(peers)} for name in titles}
        scores = {}
        for _ in range(self.options.rounds):
            for framework in self.select_frameworks(peers):
                cache_directory = self.create_temporary_directory()
                for name in titles:
                    output_directory = self.create_temporary_directory()
                    command = (
                        ["-m", "tensortree", *cli_arguments, "--out", output_directory]
                        if framework == TENSORTREE
                        else peers[framework]
                    )
                    output, elapsed = run_process(command, cache_directory)
                    result = json.loads(
                        (output_directory / "summary.json").read_text() if framework == TENSORTREE else output
                    )
                    scores[framework] = get_score(result) if framework == TENSORTREE else result["score"]
                    times[name][framework].append(elapsed)
        for name in titles:
            peer, cells = self.compare_times(name, times[name])
            other_peers_cell = "; ".join(
                f"{framework} {format_number(median(peer_times))}"
                for framework, peer_times in times[name].items()
                if framework not in (TENSORTREE, peer)
            )
            print_row(name, *cells, f"{scores[TENSORTREE]:.3f} / {scores[peer]:.3f}", other_peers_cell)

    def run_processes_table(self):
        from sklearn.datasets import load_digits

        print_header(
            "Start to exit", "Ours, s", "Fastest peer", "Ratio", "Accuracy or loss", "Other peers, s"
        )
        only, text_file = self.options.only, self.options.shakespeare
        fashion_directory = self.options.fashion.resolve()
        if fashion_directory.exists() and (not only or "epochs" in only):
            peers = {
                framework: [SCRIPTS[framework][0], "epochs", fashion_directory]
                for framework in (TORCH, FLAX, KERAS)
            }
            cli_arguments = ["train", "five_epochs.yaml", f"data.path={fashion_directory}"]
            self.compare_processes(
                "five epochs",
                cli_arguments,
                lambda summary: summary["test"]["accuracy"],
                peers,
                warm_cache=True,
            )
        if text_file and (not only or "shakespeare" in only):
            cli_arguments = [
                "train",
                "../../configs/char_transformer.yaml",
                f"data.path={text_file.resolve()}",
            ]
            peers = {TORCH: ["shakespeare_torch.py", text_file.resolve()]}
            self.compare_processes(
                "Shakespeare", cli_arguments, lambda summary: summary["validation"]["loss"], peers
            )
        (x, y), digits_file = load_digits(return_X_y=True), self.temporary_directory / "digits.npz"
        np.savez(digits_file, x=np.float32(x / 16), y=y)
        for epochs in (30, 100) if not only or "sweep" in only else ():
            # Keras is several times slower than PyTorch here, so the longer sweep omits it.
            peers = {
                framework: [SCRIPTS[framework][0], "sweep", digits_file, epochs]
                for framework in [TORCH, *[KERAS] * (epochs < 100)]
            }
            cli_arguments = ["sweep", "sweep.yaml", f"data.path={digits_file}", f"train.epochs={epochs}"]
            self.compare_processes(
                f"sweep, {epochs} epochs",
                cli_arguments,
                lambda summary: summary["ranking"][0]["scores"]["accuracy"]["mean"],
                peers,
            )


def plot_ratios(ratios, file):
    from matplotlib.figure import Figure

    chart = Figure((7, 1 + 0.22 * len(ratios)), layout="constrained")
    axes = chart.subplots()
    colors = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in ratios.values()]
    bars = axes.barh(list(ratios), np.subtract(list(ratios.values()), 1), left=1, color=colors)
    axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios.values()], padding=3)
    axes.set(
        xscale="log", xlabel="The fastest peer's time / tensortree's time", ylim=(len(ratios) - 0.4, -0.6)
    )
    axes.set_xlim(min(0.5, 0.7 * min(ratios.values())), 1.5 * max(2, *ratios.values()))
    axes.set_xticks([0.5, 1, 2, 4], ["0.5", "1", "2", "4"])
    axes.minorticks_off()
    axes.axvline(2, color="grey", linestyle=":")
    chart.savefig(file, dpi=90)


def main():
    cpu_tables, gpu_tables = (
        ["main", "trees", "sampling", "processes", "wide"],
        ["gpu", "gpu_wide"],
    )
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tables",
        nargs="+",
        choices=[*cpu_tables, "bfloat16", *gpu_tables],
        help="default: the tables for this device except bfloat16, for which PyTorch needs a recent CPU",
    )
    parser.add_argument(
        "--only", nargs="+", choices=[*workloads.ALL_WORKLOADS, "epochs", "shakespeare", "sweep"]
    )
    parser.add_argument("--peers", nargs="*", choices=list(SCRIPTS)[1:], default=list(SCRIPTS)[1:])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--compile-in-parallel",
        action="store_true",
        help="start a table's processes at once. Steps are timed one at a time; first steps contend",
    )
    default_fashion_directory = Path("/usr/share/datasets/fashion-mnist")
    parser.add_argument(
        "--fashion",
        type=Path,
        default=default_fashion_directory,
        help="Fashion-MNIST's directory, for five epochs",
    )
    parser.add_argument("--shakespeare", type=Path, help="Tiny Shakespeare's text file")
    parser.add_argument("--chart", type=Path, default=Path("benchmark.png"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        benchmark = Benchmark(options, Path(temporary_directory))
        for table in options.tables or (cpu_tables if benchmark.backend == "cpu" else gpu_tables):
            getattr(benchmark, f"run_{table}_table")()
    if benchmark.ratios:
        plot_ratios(benchmark.ratios, options.chart)


if __name__ == "__main__":
    main()
