"""Markdown table output for the benchmarks."""

from statistics import median


def format_number(value):
    return f"{value:.3g}" if value < 100 else f"{value:.0f}"


def format_median_and_range(values):
    return format_number(median(values)) + f" ({format_number(min(values))}–{format_number(max(values))})" * (
        len(values) > 1
    )


def print_row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))
