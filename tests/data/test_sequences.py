import numpy as np
import pytest
from helpers import CompilationRecorder, get_leaf_bytes
from hypothesis import given
from hypothesis import strategies as st

import tensortree as tt
from tensortree import TensortreeError, data, nn, optim

RNG = np.random.default_rng(0)
X = [RNG.integers(5, size=RNG.integers(1, 30)) for _ in range(70)]
Y = [int(x[-1] > 2) for x in X]


@given(st.lists(st.integers(1, 50), min_size=1, max_size=40), st.integers(1, 9), st.integers(1, 4))
def test_buckets_yield_each_sequence_once_in_few_shapes(lengths, batch_size, bucket_count):
    x = [np.full(length, index + 1) for index, length in enumerate(lengths)]
    buckets = data.Buckets(x, [-row for row in x], batch_size, buckets=bucket_count, per_step=True)
    batches, shuffled = list(buckets), list(buckets.iterate_shuffled([1]))
    assert {row[0] for inputs, _, _ in shuffled for row in inputs} == set(range(1, len(x) + 1))
    assert all(mask.any(1).all() for _, _, mask in shuffled)
    assert len(batches) == len(buckets) and len({batch[0].shape for batch in batches}) <= bucket_count
    actual = [
        (inputs[mask].tolist(), targets[mask].tolist())
        for batch in batches
        for inputs, targets, mask in zip(*batch, strict=True)
        if mask.any()
    ]
    assert sorted(actual) == [(row.tolist(), (-row).tolist()) for row in x]


@pytest.mark.slow
def test_buckets_compile_once_per_shape_match_padded_metrics_and_resume_exactly(tmp_path):
    trainer = tt.Trainer(
        nn.gru(2, 5, 4, 8, 1, per_step=False), "cross_entropy", optim.adam(0.03), ["accuracy"]
    )
    buckets = data.Buckets(X, Y, 8, buckets=2)
    initial_state = trainer.init(next(iter(buckets))[0])
    with CompilationRecorder() as compiled:
        state, _ = trainer.fit(initial_state, buckets, epochs=8, progress=False)
    assert sum("run_steps" in name for name in compiled) == 2
    x, mask = data.pad(X)
    expected = trainer.evaluate(state, (x, np.array(Y), mask))
    assert (
        trainer.evaluate(state, buckets) == pytest.approx(expected, rel=1e-4) and expected["accuracy"] > 0.95
    )

    with pytest.raises(ZeroDivisionError):
        trainer.fit(
            initial_state,
            buckets,
            epochs=8,
            checkpoint=tmp_path,
            callbacks=[tt.Callback(lambda *_: 1 / 0, 13)],
        )
    assert get_leaf_bytes(
        trainer.fit(initial_state, buckets, epochs=8, checkpoint=tmp_path)[0]
    ) == get_leaf_bytes(state)


def test_ragged_data_error_suggests_buckets():
    trainer = tt.Trainer(nn.mlp(2), "cross_entropy")
    state = trainer.init(np.zeros((1, 3)))
    for x in (X, [row.tolist() for row in X]):
        with pytest.raises(TensortreeError, match="Buckets"):
            trainer.fit(state, (x, Y), epochs=1)
    with pytest.raises(TensortreeError, match="per_step"):
        data.Buckets(X, X)


def test_buckets_and_pad_return_plain_tuples_and_keep_ignored_labels():
    buckets = data.Buckets([[1, 2, 3], [4]], [[-100, 0, 1], [-100]], buckets=1, per_step=True)
    (batch,) = buckets
    assert type(batch) is type(next(buckets.iterate_shuffled([0]))) is type(data.pad(X)) is tuple
    _, y, mask = batch
    assert y.tolist() == [[-100, 0, 1], [-100, 0, 0]] and mask.tolist() == [[1, 1, 1], [1, 0, 0]]


def test_buckets_accept_sequences_without_targets():
    ((x, y, mask),) = data.Buckets([[1, 2, 3], [4]], None, buckets=1)
    assert x.tolist() == [[1, 2, 3], [4, 0, 0]] and y is None and mask.sum(1).tolist() == [3, 1]


def test_buckets_reject_mismatched_target_lengths():
    with pytest.raises(TensortreeError, match="sequence 1 has 1 steps, but 2 targets"):
        data.Buckets([[1, 2], [3]], [[0, 1], [0, 1]], per_step=True)
