import gzip

import numpy as np
import pytest
from helpers import encode_idx, make_blobs, sample_normal, write_idx_directory

from tensortree import TensortreeError, data


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize(
    "rename",
    [
        str,
        str.upper,
        lambda name: name.replace("-idx", ".idx"),
        lambda name: f"emnist-{name.replace('t10k', 'test')}.gz".replace(".gz.gz", ".gz"),
    ],
)
def test_idx_accepts_common_file_names(tmp_path, zipped, rename):
    x, y = write_idx_directory(tmp_path, zipped=zipped)
    for file in list(tmp_path.iterdir()):
        file.rename(file.with_name(rename(file.name)))
    dataset = data.idx(tmp_path, validation=0)
    assert (dataset.train[0][..., 0] == x).all() and (dataset.test[1] == y).all()
    assert (
        dataset.classes == 4
        and dataset.validation is None
        and dataset.preprocess(dataset.train[0]).max() == 1
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"<html>", "not an IDX file"),
        (encode_idx(np.ones(60))[:-1], "needs 60 bytes, found 59"),
        (encode_idx(np.ones(60)) + b"x", "found more"),
        (b"\0\0\x08\x02" + b"\xff" * 8, "found 0"),
        (gzip.compress(encode_idx(np.ones(60)), mtime=0)[:-6], "corrupt"),
        (encode_idx(np.ones(59)), "one non-negative integer .* for each image"),
    ],
)
def test_idx_error_names_corrupt_file(tmp_path, content, message):
    write_idx_directory(tmp_path)
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(content)
    with pytest.raises(TensortreeError, match=f"train-labels-idx1-ubyte.*{message}"):
        data.idx(tmp_path)


def load_npz(tmp_path, arrays, **options):
    np.savez(tmp_path / "d.npz", **arrays)
    return data.npz(tmp_path / "d.npz", **options)


@pytest.mark.parametrize("names", ["x y", "X Y", "x_train y_train", "train_X train_y"])
@pytest.mark.parametrize(
    "encode_labels", [lambda y: y, lambda y: y[:, None].astype("u1"), lambda y: np.eye(3)[y]]
)
def test_npz_accepts_equivalent_names_and_label_encodings(tmp_path, names, encode_labels):
    x, y = make_blobs()
    dataset = load_npz(tmp_path, dict(zip(names.split(), [x, encode_labels(y)], strict=True)), validation=0)
    assert (dataset.train[0] == x).all() and dataset.train[1].tolist() == y.tolist() and dataset.classes == 3


def test_npz_uses_stored_splits(tmp_path):
    sizes = {"train": 9, "val": 4, "test": 2}
    dataset = load_npz(
        tmp_path,
        {f"{prefix}_{name}": sample_normal(size, 2) for name, size in sizes.items() for prefix in "xy"},
    )
    assert [len(split[0]) for split in (dataset.train, dataset.validation, dataset.test)] == [9, 4, 2]
    assert dataset.classes is None


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"features": np.ones((4, 2))}, {}, "found: features"),
        ({"x": np.ones((4, 2)), "y": np.ones(3)}, {}, "same number of rows"),
        ({"x": np.ones((3, 2)), "y": np.array([1200, 30, 700])}, {}, "classes or regression targets"),
        ({"x": np.ones((3, 2)), "y": np.array([1, -1, 1])}, {"task": "classification"}, "row 1 is -1"),
        ({"x": np.ones((2, 2)), "y": [-100, -100]}, {"task": "classification"}, "every training label"),
        ({"x": np.ones((2, 2)), "y": [-100, -100]}, {}, "Set the option task"),
        ({"x": np.ones((2, 2)), "y": np.ones((2, 3), bool)}, {}, "multi-label targets"),
        (
            {"x": np.ones((1, 2, 2), "u1"), "y": [1], "x_test": np.ones((1, 2, 2)), "y_test": [1]},
            {},
            "same trailing shape and scale",
        ),
        ({"x": np.ones((2, 2)), "y": np.array([{}, {}])}, {}, "Object arrays"),
        ({"x": np.ones((2, 2)), "y": np.arange(2), "y_test": np.arange(2)}, {}, "found only y_test"),
        ({"x": np.ones((2, 2)), "y": np.arange(2), "x_val": np.ones((2, 2))}, {}, "found only x_val"),
        ({"x": np.ones((2, 2)), "y": np.ones((2, 0))}, {}, "y is empty"),
        ({"x": np.ones(()), "y": np.ones(2)}, {}, "x is empty or a scalar"),
        ({"x": np.ones((2, 2), complex), "y": np.ones(2)}, {}, "expected real numbers"),
    ],
)
def test_npz_rejects_invalid_arrays(tmp_path, arrays, options, message):
    with pytest.raises(TensortreeError, match=f"d.npz: .*{message}"):
        load_npz(tmp_path, arrays, **options)


def test_npz_accepts_per_step_labels_and_test_only_files(tmp_path):
    ids = np.arange(30).reshape(10, 3) % 4
    assert load_npz(tmp_path, {"x": ids, "y": ids}, task="classification").classes == 4
    assert len(load_npz(tmp_path, {"x_test": ids, "y_test": sample_normal(10)}, validation=0).train[0]) == 10


@pytest.mark.parametrize("task", [None, "classification"])
def test_npz_does_not_count_ignored_label_as_class(tmp_path, task):
    y = np.tile([0, 1, 2, -100], 5)
    dataset = load_npz(tmp_path, {"x": np.arange(20)[:, None], "y": y}, task=task)
    assert dataset.classes == 3 and sorted(dataset.validation[1]) == [-100, 0, 1, 2]
    assert (dataset.train[1] == y[dataset.train[0][:, 0]]).all()


def test_npz_keeps_ignored_per_step_labels(tmp_path):
    y = np.array([[-100, -100, 4], [-100, 0, 1]])
    dataset = load_npz(tmp_path, {"x": np.ones((2, 3), int), "y": y}, task="classification", validation=0)
    assert dataset.classes == 5 and dataset.train[1].tolist() == y.tolist()


def test_idx_accepts_ignored_label_but_no_other_negative_label(tmp_path):
    write_idx_directory(tmp_path, size=4)

    def load_labels(labels):
        header = b"\0\0\x09\x01\0\0\0\x04"  # int8, shape [4]
        (tmp_path / "train-labels-idx1-ubyte").write_bytes(header + np.int8(labels).tobytes())
        return data.idx(tmp_path, validation=0)

    dataset = load_labels([0, -100, 2, 1])
    assert dataset.classes == 3 and dataset.train[1].tolist() == [0, -100, 2, 1]
    with pytest.raises(TensortreeError, match="non-negative integer"):
        load_labels([0, -1, 2, 1])
    with pytest.raises(TensortreeError, match="every training label is -100"):
        load_labels([-100] * 4)


def test_npz_keeps_training_row_for_per_step_class(tmp_path):
    y = np.zeros((4, 3), int)
    y[2, 1] = 1
    for seed in range(8):
        dataset = load_npz(tmp_path, {"x": y, "y": y}, task="classification", validation=0.5, seed=seed)
        assert dataset.train[1].sum() == 1 and len(dataset.validation[1]) == 2


def test_npz_ignores_unlabeled_test_inputs(tmp_path):
    x, y = make_blobs()
    with pytest.warns(UserWarning, match="x_test, which has no y_test"):
        assert load_npz(tmp_path, {"x_train": x, "y_train": y, "x_test": x}).test is None


def test_npz_converts_big_endian_arrays(tmp_path):
    x = load_npz(tmp_path, {"x": np.eye(2, dtype=">f4"), "y": np.arange(2)}, validation=0).train[0]
    assert x.dtype == np.float32 and x.tolist() == [[1, 0], [0, 1]]


def test_idx_validates_test_split(tmp_path):
    write_idx_directory(tmp_path)
    test_file = tmp_path / "t10k-images-idx3-ubyte"
    test_file.write_bytes(b"\0\0\x09" + test_file.read_bytes()[3:])  # int8
    with pytest.raises(TensortreeError, match="the test images have int8"):
        data.idx(tmp_path)
    (tmp_path / "t10k-labels-idx1-ubyte").unlink()
    with pytest.warns(UserWarning, match="no matching labels file"):
        assert data.idx(tmp_path).test is None
