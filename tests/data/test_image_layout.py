import warnings

import pytest
from PIL import Image

from tensortree import TensortreeError, data
from tensortree.data.dataset import use_format_1_splits


def write_layout(root, layout):
    """Write 5 images into each directory of `layout`, in which `*` stands for both `cat` and `dog`."""
    for name in {pattern.replace("*", label) for pattern in layout.split() for label in ("cat", "dog")}:
        (root / name).mkdir(parents=True, exist_ok=True)
        for index in range(5):
            Image.new("L", (2, 2), index).save(root / name / f"{index}.png")


def count_rows(dataset):
    return [len(split[1]) if split else 0 for split in (dataset.train, dataset.validation, dataset.test)]


@pytest.mark.parametrize(
    ("layout", "labels", "row_counts", "ignored_name"),
    [
        ("TrainSet/* val2017/* testdata/*", "cat dog", [10, 10, 10], None),
        ("training/* validation/* evaluation/cat", "cat dog", [10, 10, 5], None),
        ("seg_train/seg_train/* seg_test/seg_test/* seg_pred/seg_pred", "cat dog", [8, 2, 10], "seg_pred"),
        ("archive/pets/train/* archive/pets/test/*", "cat dog", [8, 2, 10], None),
        ("*/train */test", "cat dog", [8, 2, 10], None),
        ("* test/*", "cat dog", [8, 2, 10], None),
        ("* test", "cat dog", [8, 2, 0], "test"),
        ("train/* val/* test/unknown", "cat dog", [10, 10, 0], "test"),
        ("train/* val test1", "cat dog", [8, 2, 0], "val"),
        ("train/* test/Cat test/unlabeled", "cat dog", [8, 2, 5], "unlabeled"),
        ("train/* test/cat/tabby", "cat dog", [8, 2, 5], None),
        ("bus car train", "bus car train", [12, 3, 0], None),
        ("bullet_train test_tube valid", "bullet_train test_tube valid", [12, 3, 0], None),
        ("control test", "control test", [8, 2, 0], None),
        ("train/* train/test", "cat dog test", [12, 3, 0], None),
        ("train/bus train/train test/bus test/train", "bus train", [8, 2, 10], None),
        ("train/bus train/train", "bus train", [8, 2, 0], None),
    ],
)
def test_images_finds_splits_and_classes(tmp_path, layout, labels, row_counts, ignored_name):
    write_layout(tmp_path, layout)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        dataset = data.images(tmp_path)
        reloaded = data.images(tmp_path, fitted=dataset.fitted)
    assert dataset.labels == labels.split() and count_rows(dataset) == count_rows(reloaded) == row_counts
    assert dataset.train[1].tolist() == reloaded.train[1].tolist()
    assert any(str(item.message).endswith(ignored_name) for item in caught) if ignored_name else not caught


@pytest.mark.parametrize(
    "layout",
    [
        "train test",
        "Train Valid extra",
        "train/good test/good test/cracked",
        "val/* test/*",
        "*_train *_test",
    ],
)
def test_images_rejects_splits_without_training_classes(tmp_path, layout):
    write_layout(tmp_path, layout)
    with (
        warnings.catch_warnings(action="ignore"),
        pytest.raises(TensortreeError, match="splits, not classes"),
    ):
        data.images(tmp_path)


def test_images_reproduces_layout_of_stored_run(tmp_path):
    write_layout(tmp_path, "a/train a/test")
    dataset = data.images(tmp_path / "a", fitted={"labels": ["test", "train"], "shape": [2, 2, 1]})
    assert count_rows(dataset) == [8, 2, 0]
    write_layout(tmp_path, "b/*/train b/*/test")
    with use_format_1_splits():
        assert count_rows(data.images(tmp_path / "b")) == [16, 4, 0]


@pytest.mark.parametrize(
    "layout", ["data/train/* data/test/* samples", "fold1/train/* fold1/test/* fold2/train/* fold2/test/*"]
)
def test_images_rejects_nested_datasets(tmp_path, layout):
    write_layout(tmp_path, layout)
    with pytest.raises(TensortreeError, match=r"ambiguous.*Set path to .*(data|fold2)"):
        data.images(tmp_path)
