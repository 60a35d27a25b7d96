"""What `fit` and `predict` accept as data."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_close, get_leaf_bytes, make_blobs, sample_normal

import tensortree as tt
from tensortree import TensortreeError, nn

X, Y = make_blobs(20)
BATCHES = [(X[start : start + 8], Y[start : start + 8]) for start in range(0, 20, 8)]
TRAINER = tt.Trainer(nn.Dense(3), "cross_entropy")
STATE = TRAINER.init(X)


class IndexedLoader:
    epoch_count = 0

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return X[8 * index : 8 * index + 8], Y[8 * index : 8 * index + 8]

    def on_epoch_end(self):
        self.epoch_count += 1


def test_indexed_loader_matches_batch_list():
    loader = IndexedLoader()
    actual, expected = (TRAINER.fit(STATE, data, epochs=2, progress=False) for data in (loader, BATCHES))
    assert get_leaf_bytes(actual) == get_leaf_bytes(expected) and loader.epoch_count == 2


@pytest.mark.parametrize(
    "data",
    [
        (X, Y),
        tt.data.Batch(X),
        BATCHES,
        IndexedLoader(),
        torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.tensor(X)), 6),
        torch.utils.data.DataLoader(X, 6),
        X.tolist(),
    ],
    ids=["pair", "batch", "list", "indexed", "tuples", "tensors", "numbers"],
)
def test_predict_accepts_same_data_as_fit(data):
    assert_close(TRAINER.predict(STATE, data), X @ STATE.params["kernel"])


def test_predict_preserves_order_of_bucketed_sequences():
    sequences = [sample_normal(length, 2) for length in (2, 7, 3)]
    trainer = tt.Trainer(nn.GlobalAvgPool(), "mse")
    outputs = trainer.predict(trainer.init(sequences[0][None]), tt.data.Buckets(sequences, np.zeros(3), 2))
    assert_close(outputs, np.array([sequence.mean(0) for sequence in sequences]))


def test_loaders_with_misaligned_rows_are_rejected():
    dataset = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(X))
    with pytest.raises(TensortreeError, match="shuffle=False"):
        TRAINER.predict(STATE, torch.utils.data.DataLoader(dataset, shuffle=True))
    with pytest.raises(TensortreeError, match="wrap it in a DataLoader"):
        TRAINER.fit(STATE, dataset, epochs=1)


def test_bfloat16_tensors_and_nullable_columns_are_converted():
    rounded, trainer = torch.tensor(X).bfloat16(), tt.Trainer(TRAINER.model, "cross_entropy")
    assert_close(trainer.evaluate(STATE, (rounded, Y)), trainer.evaluate(STATE, (rounded.float(), Y)))
    frame = pd.DataFrame(X).astype("Float64").assign(**{"flag": pd.array(Y > 0, "boolean")}).drop(columns=0)
    expected = trainer.evaluate(STATE, (np.c_[X[:, 1:], Y > 0], Y))
    assert_close(trainer.evaluate(STATE, (frame, pd.Series(Y, dtype="Int64"))), expected)
    frame.iloc[3, 1] = pd.NA
    with pytest.raises(TensortreeError, match=r"x\[3, 1\] is nan"):
        trainer.evaluate(STATE, (frame, Y))
