"""Train one MLP on the digits with each of the five built-in optimizers, and plot the learning curves.

Each optimizer's learning rate is selected from a grid, by mean final validation loss over the seeds.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import tensortree as tt
from tensortree import nn, optim

LEARNING_RATE_GRIDS = {
    optim.const_step: [0.1, 0.3, 1.0, 3.0],
    optim.momentum: [0.01, 0.03, 0.1, 0.3],
    optim.adagrad: [0.01, 0.03, 0.1, 0.3],
    optim.rmsprop: [0.0003, 0.001, 0.003, 0.01],
    optim.adam: [0.001, 0.003, 0.01, 0.03],
}
METRIC_TITLES = ["training loss", "validation loss", "validation accuracy"]


def compute_learning_curves(optimizer, digits, epochs, seed_count):
    """Train once per seed, and return the metrics as an array of shape [seed, epoch, metric]."""
    trainer = tt.Trainer(nn.mlp(digits.classes, [128]), "cross_entropy", optimizer, ["accuracy"])
    histories = [
        trainer.fit(
            trainer.init(digits.train[0][:1], seed),
            digits.train,
            epochs=epochs,
            validation=digits.validation,
            progress=False,
        )[1]
        for seed in range(seed_count)
    ]
    return np.array(
        [[[record["loss"], *record["validation"].values()] for record in history] for history in histories]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("curves.png"))
    options = parser.parse_args()

    digits, epochs = tt.data.digits(), np.arange(1, options.epochs + 1)
    figure = Figure(figsize=(13, 4), layout="constrained")
    axes = figure.subplots(1, 3)
    print("| Optimizer | Learning rate | Validation loss | Validation accuracy |\n| --- | --- | --- | --- |")
    for make_optimizer, learning_rates in LEARNING_RATE_GRIDS.items():
        curves_by_rate = {
            learning_rate: compute_learning_curves(
                make_optimizer(learning_rate), digits, options.epochs, options.seeds
            )
            for learning_rate in learning_rates
        }
        learning_rate = min(
            curves_by_rate, key=lambda learning_rate: curves_by_rate[learning_rate][:, -1, 1].mean()
        )
        best_curves = curves_by_rate[learning_rate]
        _, final_loss, final_accuracy = best_curves[:, -1].mean(0)
        print(f"| {make_optimizer.__name__} | {learning_rate} | {final_loss:.3f} | {final_accuracy:.1%} |")
        for panel, values in zip(axes, best_curves.transpose(2, 0, 1), strict=True):
            panel.plot(epochs, values.mean(0), label=f"{make_optimizer.__name__} at {learning_rate}")
            panel.fill_between(epochs, values.min(0), values.max(0), alpha=0.12)
    for panel, title in zip(axes, METRIC_TITLES, strict=True):
        panel.set(title=title, xlabel="epoch", yscale="log" if "loss" in title else "linear")
    axes[2].set_ylim(0.9, 1)
    axes[0].legend()
    figure.savefig(options.out, dpi=90)


if __name__ == "__main__":
    main()
