"""Errors and warnings for API misuse, such as calls that follow the conventions of other libraries."""

import warnings

import jax
import numpy as np
import pytest
from helpers import assert_close, make_blobs, mark_slow_except, sample_normal, write_table

import tensortree as tt
from tensortree import TensortreeError, data, experiment, nn, optim

X, Y = make_blobs()
TRAINER = tt.Trainer(nn.mlp(3, [4]), "cross_entropy")
STATE = TRAINER.init(X[:1])
NO_PROGRESS = {"progress": False}


class FakeDataFrame:
    """Implements the attributes of a pandas DataFrame that the trainer reads."""

    def __init__(self, values, columns):
        self.values, self.columns, self.dtypes = values, list(columns), [np.dtype(float), np.dtype(bool)]

    def __array__(self, dtype=None, copy=None):
        return self.values.astype(object)


class LayerReturningOnlyOutput(nn.Layer):
    def apply(self, params, model_state, x, *, key, train, mask=None):
        return x


def evaluate_model(model, loss, *batch):
    trainer = tt.Trainer(model, loss)
    return trainer.evaluate(trainer.init(batch[0]), batch)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: nn.LayerNorm(64), "eps: expected a number above 0 and below 1"),
        (lambda: nn.LayerNorm([4]), "eps: expected"),
        (lambda: nn.Dense(4, 8), "infers its input size"),
        (lambda: nn.Dense(4, use_bias=False), r"Dense\(features, activation, \*, bias\).*mean 'bias'"),
        (lambda: nn.LSTM(4, 32), r"LSTM\(features, \*, last, reverse\): too many"),
        (lambda: nn.Linear, "Did you mean 'Dense'"),
        (lambda: nn.Sequential([nn.Dense(2)]), r"\*layers"),
        (lambda: nn.Sequential(nn.Flatten), r"Flatten\(\)"),
        (lambda: optim.sgd, "Did you mean 'const_step'"),
        (lambda: optim.adam(lr=0.1), "Did you mean 'learning_rate'"),
        (lambda: optim.adam(STATE.params), "learning_rate: expected a number"),
        (lambda: optim.adam(0.1, (0.9, 0.99)), "b1: expected a number"),
        (lambda: optim.per_path({"head": optim.frozen()}).init(STATE.params), r"'head/\*'"),
        (lambda: tt.Trainer(nn.mlp(3), "sparse_categorical_crossentropy"), "mean 'cross_entropy'"),
        (lambda: TRAINER.init(X, jax.random.key(0)), "seed: expected an integer"),
        (lambda: TRAINER.fit(STATE, X, Y, epochs=1), r"fit\(state, data, \*"),
        (lambda: setattr(TRAINER, "loss", "mse"), "no attribute 'loss'"),
        (lambda: tt.save(STATE, "directory"), r"save\(path, tree.*expected a path"),
        (
            lambda: evaluate_model(LayerReturningOnlyOutput(), "mse", X, X),
            r"must return \(output, model_state\)",
        ),
        (lambda: evaluate_model(nn.Dense(1, "sigmoid"), "binary_cross_entropy", X, Y > 0), "takes logits"),
        (lambda: evaluate_model(nn.Dense(3, jax.nn.softmax), "cross_entropy", X, Y), "takes logits"),
        (lambda: TRAINER.evaluate(STATE, (X, np.ones((len(X), 3)))), "row that sums to 1"),
        (
            lambda: evaluate_model(
                nn.GRU(3, last=True), "mse", sample_normal(2, 5, 1), sample_normal(2, 3), [5, 2]
            ),
            "lengths",
        ),
    ],
)
def test_api_misuse_error_names_fix(invalid_call, message):
    with pytest.raises((TensortreeError, TypeError, AttributeError), match=message):
        invalid_call()


def test_sigmoid_output_is_accepted_with_mse():
    assert 0 < evaluate_model(nn.Dense(1, "sigmoid"), "mse", X, Y > 0)["loss"] < 1


@pytest.mark.parametrize(
    ("output_count", "loss", "y", "activation"),
    [(3, "cross_entropy", Y, jax.nn.softmax), (1, "binary_cross_entropy", Y > 0, jax.nn.sigmoid)],
)
def test_postprocess_returns_probabilities_and_preserves_accuracy(output_count, loss, y, activation):
    plain, postprocessed = (
        tt.Trainer(nn.Dense(output_count), loss, metrics=["accuracy"], postprocess=postprocess)
        for postprocess in (None, activation)
    )
    state = plain.init(X)
    assert postprocessed.evaluate(state, (X, y)) == plain.evaluate(state, (X, y))
    assert_close(postprocessed.predict(state, X), activation(plain.predict(state, X)))


def test_evaluate_rejects_reordered_data_frame_columns():
    trainer, frame = tt.Trainer(TRAINER.model, "cross_entropy"), FakeDataFrame(X, "abcde")
    state = trainer.init(frame)
    assert_close(trainer.predict(state, frame), trainer.predict(state, X))
    with pytest.raises(TensortreeError, match="expected the columns"):
        trainer.evaluate(state, (FakeDataFrame(X[:, ::-1], "edcba"), Y))


def test_trainer_warns_on_channels_first_input_and_ended_schedule():
    with pytest.warns(match="channels first"):
        tt.Trainer(nn.cnn(3, [2]), "cross_entropy").init(np.zeros((1, 3, 16, 16)))
    trainer = tt.Trainer(TRAINER.model, "cross_entropy", optim.adam(optim.cosine(0.1, 3)))
    with warnings.catch_warnings(action="error"):
        state, _ = trainer.fit(trainer.init(X), (X, Y), steps=3, **NO_PROGRESS)
    with pytest.warns(match="changed no parameter"):
        trainer.fit(state, (X, Y), steps=3, **NO_PROGRESS)


ROWS = [[index * 7 % 13 + 1, index * 5 % 11 + 0.5, index % 4, "ab"[index // 15]] for index in range(30)]


def load_table(directory, header, rows, target="label", **options):
    lines = (",".join(map(str, row)) + "\n" for row in [*header, *rows])
    (directory / "t.csv").write_text("".join(lines))
    return data.table(directory / "t.csv", target, validation=0, **options)


def test_table_rejects_missing_header(tmp_path):
    for rows in (ROWS, [*ROWS[:9], ["", "", "", "a"], *ROWS[9:]], [[row[3], "wxyz"[row[2]]] for row in ROWS]):
        with pytest.raises(TensortreeError, match="add a header row"):
            load_table(tmp_path, [], rows, "a")
    assert len(load_table(tmp_path, [[2019, 2020, 2021, "label"]], ROWS).train[1]) == 30


def test_table_drops_index_column_and_totals_row(tmp_path):
    header = ["u", "v", "w", "label"]
    clean = load_table(tmp_path, [header], ROWS)
    assert_close(
        load_table(tmp_path, [["", *header]], [[index, *row] for index, row in enumerate(ROWS, 1)]).train,
        clean.train,
    )
    with pytest.warns(match=r"\['X'\] repeat the target"):  # a named counter may be a feature
        load_table(tmp_path, [["X", *header]], [[index, *row] for index, row in enumerate(ROWS, 1)])
    with pytest.warns(match="dropped as a total"):
        totals = [*(sum(row[index] for row in ROWS) for index in range(3)), ""]
        assert_close(load_table(tmp_path, [header], [*ROWS, totals]).train, clean.train)


def test_prediction_table_needs_no_target(tmp_path):
    clean, rows = load_table(tmp_path, [["u", "v", "w", "label"]], ROWS), [row[:3] for row in ROWS]
    actual = load_table(tmp_path, ["uvw"], [*rows[:5], ["", "", ""], *rows[5:]], None, fitted=clean.fitted)
    assert_close(jax.tree.map(lambda leaf: np.delete(leaf, 5, 0), actual.train[0]), clean.train[0])


@pytest.mark.parametrize(
    "name", mark_slow_except(["a.csv", "a.npz", "weights.npz", "weights.json", "a.html"], "a.csv")
)
def test_command_overwrites_only_previous_output(tmp_path, name):
    table_file, run_directory, output_file = tmp_path / "shop.csv", tmp_path / "run", tmp_path / name
    write_table(table_file)
    config = {
        "data": {"type": "table", "path": table_file, "target": "kind"},
        "model": "mlp",
        "train": {"steps": 1},
    }
    tt.run(config, run_directory, quiet=True)

    def write_output():
        if name.startswith("weights"):
            return experiment.export(run_directory, output_file)
        return (
            experiment.report(run_directory, output_file)
            if ".html" in name
            else experiment.predict(run_directory, table_file, out=output_file)
        )

    write_output()
    write_output()
    with pytest.raises(TensortreeError, match="belongs to the run"):
        experiment.export(run_directory, run_directory / "vocabulary.json")
    np.savez(output_file, x=X) if ".npz" in name else output_file.write_text('{"notes": 1}')
    original_bytes = output_file.read_bytes()
    with pytest.raises(TensortreeError, match="is not a previous output"):
        write_output()
    assert output_file.read_bytes() == original_bytes
