"""The command line and the output files that the examples share."""

import argparse
import json
from pathlib import Path

import numpy as np
from PIL import Image

import tensortree as tt

GRID_SIDE = 8


def run_from_command_line(run_example, description, default_steps, reads_data=True):
    """Call `run_example` with the command-line arguments, then print its scores and write `scores.json`."""
    parser = argparse.ArgumentParser(description=description)
    if reads_data:
        parser.add_argument("data_directory", type=Path, help="a directory of IDX files, as of Fashion-MNIST")
    parser.add_argument("output_directory", type=Path, help="for checkpoints and scores; a rerun resumes")
    parser.add_argument("--steps", type=int, default=default_steps, help="default: %(default)s")
    arguments = parser.parse_args()
    tt.configure()
    try:
        scores = run_example(**vars(arguments))
    except tt.TensortreeError as error:
        parser.exit(1, f"error: {error}\n")
    text = json.dumps({"steps": arguments.steps} | scores, indent=2)
    (arguments.output_directory / "scores.json").write_text(text + "\n")
    print(text)


def load_dataset(data_directory):
    """Return the uint8 images and the labels of the training and test splits."""
    dataset = tt.data.idx(data_directory, validation=0)
    if dataset.test is None:
        raise tt.TensortreeError(f"data_directory: {data_directory} has no t10k-images-idx3-ubyte[.gz]")
    return dataset


def create_checkpoints(directory, steps):
    """Return the options for a checkpoint after each tenth of `steps`."""
    return tt.Checkpoints(directory, every_steps=max(steps // 10, 1))


def save_samples(output_directory, samples):
    """Write the first `GRID_SIDE**2` grayscale images, with values in [0, 1], to `samples.png` as a grid."""
    rows = np.split(np.asarray(samples)[: GRID_SIDE**2, ..., 0], GRID_SIDE)
    grid = np.block([list(row) for row in rows]).clip(0, 1)
    Image.fromarray(np.round(255 * grid).astype(np.uint8)).save(output_directory / "samples.png")
