import numpy as np
import pytest

from tensortree import TensortreeError
from tensortree.data import Batch, Dataset
from tensortree.data.dataset import split_train_validation, use_format_1_splits


def test_split_is_stratified_disjoint_and_seeded():
    arrays = np.arange(160), np.repeat([0, 1, 2], [100, 50, 10])
    train, validation = split_train_validation(arrays, 0.2, seed=1, stratify=True)
    assert type(train) is tuple and np.bincount(validation[1]).tolist() == [20, 10, 2]
    assert sorted([*train[0], *validation[0]]) == list(range(160))
    assert set(validation[0]) != set(split_train_validation(arrays, 0.2, seed=2, stratify=True)[1][0])


def test_split_keeps_batch_fields_aligned():
    indices = np.arange(20)
    batch = Batch({"tokens": indices}, loss_weights=indices / 2, positions=indices + 1)
    dataset = Dataset(*split_train_validation(batch, 0.25, seed=0, stratify=False))
    assert sorted([*dataset.train.x["tokens"], *dataset.validation.x["tokens"]]) == list(range(20))
    for split, row_count in [(dataset.train, 15), (dataset.validation, 5)]:
        assert isinstance(split, Batch) and split.size == row_count and split.y is split.mask is None
        assert (split.loss_weights == split.x["tokens"] / 2).all()
        assert (split.positions == split.x["tokens"] + 1).all()


def test_split_rejects_empty_result():
    with pytest.raises(TensortreeError, match=r"validation=0\.1 of 3 rows"):
        split_train_validation((np.arange(3), np.arange(3)), 0.1, seed=0, stratify=False)


@pytest.mark.parametrize("step_count", [1, 3])
def test_split_changes_only_if_class_lacks_training_row(step_count):
    random, changed_count = np.random.default_rng(0), 0
    for seed in range(200):
        labels = random.choice([-100, 0, 1, 2, 3], (30, step_count), p=[0.03, 0.8, 0.1, 0.04, 0.03]).squeeze()
        arguments = (np.arange(30), labels), random.uniform(0.1, 0.7), seed, True
        train, validation = split_train_validation(*arguments)
        with use_format_1_splits():
            stored_train, _ = split_train_validation(*arguments)
        classes = set(labels.flat) - {-100}
        assert classes <= set(train[1].flat) and len(train[0]) == len(stored_train[0])
        assert sorted([*train[0], *validation[0]]) == list(range(30))
        is_unchanged = np.array_equal(train[0], stored_train[0])
        assert is_unchanged == (classes <= set(stored_train[1].flat))
        changed_count += not is_unchanged
    assert 0 < changed_count < 200


def test_split_rejects_classes_with_one_row_each():
    with pytest.raises(TensortreeError, match="only training row of a class"):
        split_train_validation((np.arange(5), np.arange(5)), 0.2, seed=0, stratify=True)
