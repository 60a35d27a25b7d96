"""Image data sets with one directory per class."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NotRequired, Self, TypedDict

import numpy as np

from tensortree.data.dataset import (
    SPLIT_NAMES,
    ArraySplit,
    Dataset,
    Split,
    scale_pixels,
    split_train_validation,
)
from tensortree.data.file_errors import convert_os_errors
from tensortree.data.image_cache import ImageCache, gather_images
from tensortree.data.image_decoding import (
    ImageShape,
    allow_large_images,
    decode_images,
    infer_image_shape,
    infer_pixel_ranges,
    measure_images,
)
from tensortree.data.image_layout import find_images, list_images
from tensortree.data.pixel_ranges import PixelRanges
from tensortree.data.serialization import INVALID_PREPROCESSING, JsonObject, validate_json
from tensortree.errors import TensortreeError, prefix_errors
from tensortree.validation import Fraction, PositiveInt, Seed, validate_arguments


class _ImagePreprocessingJson(TypedDict):
    labels: list[str]
    shape: tuple[int, int, Literal[1, 3]]
    ranges: NotRequired[PixelRanges]


@dataclass(frozen=True)
class ImagePreprocessing:
    """The class labels, the image shape and the pixel ranges, which are stored with a run."""

    labels: list[str]
    image_shape: ImageShape
    pixel_ranges: PixelRanges

    def to_json(self) -> JsonObject:
        value: JsonObject = {"labels": list(self.labels), "shape": list(self.image_shape)}
        if self.pixel_ranges:
            value["ranges"] = {name: list(bounds) for name, bounds in self.pixel_ranges.items()}
        return value

    @classmethod
    def from_json(cls, value: JsonObject) -> Self:
        with prefix_errors(INVALID_PREPROCESSING):
            stored = validate_json(_ImagePreprocessingJson, value)
            ranges = stored.get("ranges", {})
            if min(stored["shape"]) < 1 or not all(low < high for low, high in ranges.values()):
                raise TensortreeError(
                    f"expected a positive shape and increasing ranges, found {stored['shape']} and {ranges}"
                )
        return cls(stored["labels"], stored["shape"], ranges)

    def build_dataset(
        self, train: Split, validation: Split | None = None, test: Split | None = None
    ) -> Dataset:
        return Dataset(
            train,
            validation,
            test,
            classes=len(self.labels),
            preprocess=scale_pixels,
            labels=self.labels,
            fitted=self.to_json(),
        )


@validate_arguments
def images(
    path: Path,
    size: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None,
    validation: Fraction = 0.2,
    seed: Seed = 0,
    fitted: JsonObject | None = None,
) -> Dataset:
    """Load a directory with one image directory per class, or `train`, `val` and `test` with that layout.

    Images are rotated by their EXIF orientation and resized to `size`, a side length or `[height, width]`.
    The default is their median size, scaled down to 64 on the longer side. They are uint8: grayscale if all
    files are, otherwise RGB. Images with more than 8 bits share one scale, which follows from their values.
    `fitted`, from an earlier result, fixes the size, the scale and the classes.
    """
    with prefix_errors(path), convert_os_errors(), allow_large_images():
        preprocessing = None if fitted is None else ImagePreprocessing.from_json(fitted)
        files_by_split = find_images(Path(path), preprocessing.labels if preprocessing else ())
        labels = preprocessing.labels if preprocessing else sorted(files_by_split["train"])
        class_indices = {label: index for index, label in enumerate(labels)}
        caches, targets = {}, {}
        for split_name, files_by_class in files_by_split.items():
            if unknown_labels := sorted(set(files_by_class) - set(labels)):
                raise TensortreeError(f"the class {unknown_labels[0]!r} is not among the training classes")
            examples = [(file, label) for label in sorted(files_by_class) for file in files_by_class[label]]
            caches[split_name] = ImageCache([file for file, _ in examples], split_name)
            targets[split_name] = np.array([class_indices[label] for _, label in examples], np.int32)
        preprocessing = preprocessing or _fit_preprocessing(labels, caches, size)
        shape, ranges = preprocessing.image_shape, preprocessing.pixel_ranges
        splits: dict[str, ArraySplit] = {}
        for split_name, cache in caches.items():
            pixels = cache.load_array("pixels", ranges, decode_images(cache.files, shape, ranges))
            fraction = validation if split_name == "train" and "validation" not in caches else 0
            rows = np.arange(len(pixels)), targets[split_name]
            subsets = split_train_validation(rows, fraction, seed, stratify=True)
            for name, subset in zip([split_name, "validation"], subsets, strict=True):
                if subset:
                    splits[name] = gather_images(pixels, subset[0]), subset[1]
    return preprocessing.build_dataset(*map(splits.get, SPLIT_NAMES))


def load_prediction_images(path: Path, fitted: JsonObject) -> tuple[Dataset, list[Path]]:
    """Return one image, or all images in a directory, as the training split, and their file paths."""
    preprocessing = ImagePreprocessing.from_json(fitted)
    with convert_os_errors(), allow_large_images():
        files = list_images(path) if path.is_dir() else [path]
        if not files:
            raise TensortreeError(f"{path} contains no images")
        pixels = decode_images(files, preprocessing.image_shape, preprocessing.pixel_ranges).materialize()
    return preprocessing.build_dataset((pixels, None)), files


def _fit_preprocessing(
    labels: list[str], caches: dict[str, ImageCache], size: int | tuple[int, int] | None
) -> ImagePreprocessing:
    """Infer the shape from the training split, and the pixel ranges from all splits, so that none clips."""
    measurements = {
        split_name: cache.load_array("measurements", None, measure_images(cache.files))
        for split_name, cache in caches.items()
    }
    ranges = infer_pixel_ranges(np.concatenate(list(measurements.values())))
    return ImagePreprocessing(labels, infer_image_shape(measurements["train"], size), ranges)
