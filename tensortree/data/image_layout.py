"""Discovery of the splits, the classes and the files in a directory of images."""

import os
import re
import unicodedata
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn

from tensortree.data.dataset import SPLIT_NAMES, USE_FORMAT_1_SPLITS
from tensortree.errors import TensortreeError

type FilesByClass = dict[str, list[Path]]

_IMAGE_SUFFIXES = {".avif", ".bmp", ".gif", ".heic", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm"}
_IMAGE_SUFFIXES |= {".tif", ".tiff", ".webp"}
_SPLIT_PATTERNS = {
    "train": "train|training|trainval|trn",
    "validation": "val|valid|validate|validating|validation|dev",
    "test": "test|tests|testing|tst|eval|evaluation|holdout",
    "unlabeled": "unlabell?ed|pred|predict|predictions?|inference",
}
_FILLER_PATTERN = "(?:data)?sets?|data|images?|imgs?|split|dir|folder|files"
_COMMON_CLASS_NAMES = ("valid", "dev")


class _SplitName(NamedTuple):
    """A parsed directory name: `seg_train2017` has the split `train` and the qualifier `seg`."""

    split: str
    qualifier: str


def find_images(root: Path, labels: Collection[str] = ()) -> dict[str, FilesByClass]:
    """Return the files of each split by class. `labels` are the classes of a trained model, if any."""
    if not root.is_dir():
        raise TensortreeError("expected a directory with an image directory for each class")
    root = _skip_wrapper_directories(root, labels)
    directories = _list_image_directories(root)
    if splits := _find_splits_within_classes(directories):
        if not labels:
            _reject_nested_datasets(directories, has_class_splits=True)
        return splits
    split_directories = _select_split_directories(directories, labels)
    other_directories = [directory for directory in directories if directory not in split_directories]
    train_directory = next((path for path, split in split_directories.items() if split == "train"), None)
    if train_directory:
        del split_directories[train_directory]
        _warn_ignored(other_directories, "are not splits")
        class_root = _skip_wrapper_directories(train_directory, labels)
        splits = {"train": _list_classes(class_root, _list_image_directories(class_root))}
    else:
        if not labels and not USE_FORMAT_1_SPLITS.get():
            _reject_nested_datasets(other_directories, has_class_splits=False)
        splits = {"train": _list_classes(root, other_directories)}
    if len(splits["train"]) < (1 if labels else 2):
        split_names = ", ".join(directory.name for directory in split_directories)
        raise TensortreeError(
            f"expected an image directory for each of 2 or more classes in {train_directory or root}, found "
            f"{sorted(splits['train']) or 'none'}"
            + (f". These are splits, not classes: {split_names}" if split_names else "")
            + ". Arrange the training images as CLASS/IMAGE or train/CLASS/IMAGE."
        )
    # `test` takes precedence over other names for that split, such as `eval`.
    for directory, split in sorted(
        split_directories.items(), key=lambda item: item[0].name.lower() != "test"
    ):
        if split in splits or split == "unlabeled":
            _warn_ignored([directory], "are unlabeled, or repeat a split")
        elif files_by_class := _list_held_out_classes(directory, labels or splits["train"]):
            splits[split] = files_by_class
    return splits


def list_images(directory: Path) -> list[Path]:
    """List the image files below `directory` recursively, in sorted order."""
    return sorted(_generate_images(directory))


def _select_split_directories(directories: list[Path], labels: Collection[str]) -> dict[Path, str]:
    """Return the split of each directory that is one. `train` beside `bus` and `car` is a class."""
    sibling_labels = set(map(_get_label, directories))
    if labels and sibling_labels == set(labels):
        return {}
    names = {
        directory: name
        for directory in directories
        if (name := _parse_split_name(directory.name)) and not _is_known_class(directory, labels)
    }
    children = {directory: set(map(_get_label, _list_image_directories(directory))) for directory in names}
    if all(path.parent.name.lower() == "train" and not children[path] for path in names):
        return {}

    def has_counterpart(name: _SplitName) -> bool:
        return any(
            other.qualifier == name.qualifier and other.split != name.split for other in names.values()
        )

    def is_split(directory: Path, name: _SplitName) -> bool:
        if has_counterpart(name):
            return True
        if name.split == "train":
            return len(children[directory]) > 1
        if children[directory] & (sibling_labels - {_get_label(directory)}):
            return True
        # Of only two directories, such as `control` and `test`, both must be classes.
        return (
            not name.qualifier and directory.name.lower() not in _COMMON_CLASS_NAMES and len(directories) > 2
        )

    splits = {directory: name.split for directory, name in names.items() if is_split(directory, name)}
    return {path: name.split for path, name in names.items()} if "train" in splits.values() else splits


def _is_known_class(directory: Path, labels: Collection[str]) -> bool:
    """Return whether `directory` is named like one of `labels`, and is not a split that contains others."""
    label = _get_label(directory)
    return label in labels and not any(
        child != label and child in labels for child in map(_get_label, _list_image_directories(directory))
    )


def _parse_split_name(name: str) -> _SplitName | None:
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    words = [word for word in words if not re.fullmatch(_FILLER_PATTERN, word)]
    for split, pattern in _SPLIT_PATTERNS.items():
        other_words = [word for word in words if not re.fullmatch(f"({pattern})({_FILLER_PATTERN})?", word)]
        if len(other_words) < len(words):
            return _SplitName(split, " ".join(other_words))
    return None


def _find_splits_within_classes(class_directories: list[Path]) -> dict[str, FilesByClass]:
    """Return the splits of the layout `CLASS/SPLIT/IMAGE`, or an empty dict for any other layout."""
    if USE_FORMAT_1_SPLITS.get() or all(_parse_split_name(path.name) for path in class_directories):
        return {}
    splits: dict[str, FilesByClass] = {}
    for class_directory in class_directories:
        for directory in _list_image_directories(class_directory):
            name = _parse_split_name(directory.name)
            if not name or name.qualifier or name.split not in SPLIT_NAMES:
                return {}
            files = splits.setdefault(name.split, {}).setdefault(_get_label(class_directory), [])
            files += list_images(directory)
    if len(splits) < 2 or len(splits.get("train", ())) < len(class_directories):
        return {}
    for class_directory in class_directories:
        _warn_unlabeled_files(class_directory)
    return splits


def _reject_nested_datasets(class_directories: list[Path], has_class_splits: bool) -> None:
    """Raise if a class directory may be a data set of its own, as in `fold1/train/CLASS`.

    In the layout `CLASS/SPLIT` (`has_class_splits`), that requires the same subdirectories in two classes.
    """
    previous_labels: set[str] = set()
    for directory in class_directories:
        children = _list_image_directories(directory)
        splits = {name.split: path for path in children if (name := _parse_split_name(path.name))}
        if "train" not in splits:
            continue
        labels = set(map(_get_label, _list_image_directories(splits["train"])))
        if len(labels & previous_labels) > 1 if has_class_splits else len(labels) > 1 or len(splits) > 1:
            raise TensortreeError(
                f"the layout is ambiguous: {directory} may be a class or a data set, because it contains "
                f"{splits['train'].name}. Set path to {directory}, or move the images to train/CLASS/IMAGE."
            )
        previous_labels |= labels


def _list_held_out_classes(directory: Path, labels: Collection[str]) -> FilesByClass:
    """Return the files of a validation or test directory by training label. Unlabeled files are ignored."""
    directory = _skip_wrapper_directories(directory, labels)
    labels_by_name = {label.casefold(): label for label in labels} | {label: label for label in labels}
    class_directories = _list_image_directories(directory)
    if not any(_get_label(path).casefold() in map(str.casefold, labels) for path in class_directories):
        _warn_ignored(
            [directory],
            "have no subdirectory named like a training class (to load a class with "
            "the name of a split, move all classes into a directory named train)",
        )
        return {}
    files_by_class: FilesByClass = {}
    for name, files in _list_classes(directory, class_directories).items():
        if label := labels_by_name.get(name) or labels_by_name.get(name.casefold()):
            files_by_class.setdefault(label, []).extend(files)
        elif re.fullmatch(f"unknown|{_SPLIT_PATTERNS['unlabeled']}", name.lower()):
            _warn_ignored([directory / name], "are unlabeled")
        else:
            raise TensortreeError(
                f"the class {name!r} is not among the training classes. Rename or remove {directory / name}, "
                "or add training images of that class."
            )
    return files_by_class


def _list_classes(root: Path, class_directories: list[Path]) -> FilesByClass:
    if class_directories:
        _warn_unlabeled_files(root)
    files_by_class: FilesByClass = {}
    for directory in class_directories:
        files_by_class.setdefault(_get_label(directory), []).extend(list_images(directory))
    return files_by_class


def _skip_wrapper_directories(directory: Path, labels: Collection[str]) -> Path:
    """Descend through directories that contain only one other, as extracted archives often do."""
    while len(children := _list_image_directories(directory)) == 1:
        if _is_known_class(children[0], labels) or not _list_image_directories(children[0]):
            break
        if any(_is_image(path.name) for path in directory.iterdir()):
            break
        directory = children[0]
    return directory


def _warn_unlabeled_files(directory: Path) -> None:
    if files := [file for file in directory.iterdir() if _is_image(file.name)]:
        warnings.warn(f"ignoring {len(files)} images outside any class directory: {files[0]}", stacklevel=1)


def _warn_ignored(directories: list[Path], reason: str) -> None:
    if directories:
        warnings.warn(f"ignoring directories that {reason}: {', '.join(map(str, directories))}", stacklevel=1)


def _get_label(directory: Path) -> str:
    return unicodedata.normalize("NFC", directory.name)  # macOS stores file names in decomposed form


def _list_image_directories(root: Path) -> list[Path]:
    """List the subdirectories that have an image below them."""
    with os.scandir(root) as entries:
        directories = [
            root / entry.name for entry in entries if entry.is_dir() and not _is_hidden(entry.name)
        ]
    return sorted(directory for directory in directories if any(_generate_images(directory)))


def _generate_images(directory: Path) -> Iterator[Path]:
    def raise_error(error: OSError) -> NoReturn:  # by default, `os.walk` skips an unreadable directory
        raise error

    visited = set()
    for parent, subdirectories, file_names in os.walk(directory, onerror=raise_error, followlinks=True):
        visited.add(Path(parent).resolve())  # symbolic links may form a cycle
        subdirectories[:] = [
            name
            for name in subdirectories
            if not _is_hidden(name) and Path(parent, name).resolve() not in visited
        ]
        yield from (Path(parent, name) for name in file_names if _is_image(name))


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX", "@eaDir")) or name == "lost+found"


def _is_image(name: str) -> bool:
    return not _is_hidden(name) and name[name.rfind(".") :].lower() in _IMAGE_SUFFIXES
