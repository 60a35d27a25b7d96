"""Scaling of images with more than 8 bits per channel to uint8."""

import warnings
from typing import Literal

import numpy as np

from tensortree.errors import TensortreeError

type SampleType = Literal["integer", "float"]
type PixelRanges = dict[SampleType, tuple[float, float]]  # the values that become 0 and 255

FULL_RANGES: PixelRanges = {"integer": (0, 65_535), "float": (0, 1)}
MIN_USED_FRACTION = 1 / 8
CLIPPED_FRACTION_WARNING, CLIPPED_FRACTION_ERROR = 0.01, 0.5
OUTLIER_DISTANCE = 3  # in multiples of the range of the other values
MAX_OUTLIER_IMAGE_FRACTION = 0.1


def find_inlier_range(samples: np.ndarray) -> tuple[float, float]:
    """Return the minimum and maximum of one image without outliers, such as hot pixels or a no-data value."""
    values = np.unique(samples).astype(float)  # A no-data value counts once, however many pixels have it.
    if len(values) < 8:
        low, high = map(float, np.quantile(samples, [0.02, 0.98], method="nearest"))
    else:
        trim_count = max(2, len(values) // 50)
        low, high = values[trim_count], values[-1 - trim_count]
    margin = OUTLIER_DISTANCE * (high - low)
    inliers = values[(values >= low - margin) & (values <= high + margin)]
    return inliers[0], inliers[-1]


def select_bounds(bounds: np.ndarray) -> tuple[float, float]:
    """Return the data set's minimum and maximum, from each image's extremes followed by its inlier range.

    Outliers are excluded if they have one value or occur in few images. Otherwise they may be the signal.
    """
    low, high = bounds[:, 2].min(), bounds[:, 3].max()

    def select_maximum(maxima: np.ndarray, inlier_maximum: float) -> float:
        is_outlier = maxima > inlier_maximum + OUTLIER_DISTANCE * (high - low)
        is_artifact = len(set(maxima[is_outlier])) == 1 or is_outlier.mean() <= MAX_OUTLIER_IMAGE_FRACTION
        return float(
            maxima[~is_outlier].max(initial=inlier_maximum) if is_artifact and low < high else maxima.max()
        )

    return 0.0 - select_maximum(-bounds[:, 0], -low), select_maximum(bounds[:, 1], high)


def fit_pixel_range(sample_type: SampleType, minimum: float, maximum: float) -> tuple[float, float]:
    """Return the range of the smallest bit depth that contains `minimum` and `maximum`.

    Values that are negative, or that span less than `MIN_USED_FRACTION` of it, get a min-max range.
    """
    if minimum < 0:
        return minimum, maximum if maximum > minimum else 0.0
    bit_count = 1 if sample_type == "float" and maximum <= 1 else max(8, int(np.ceil(maximum)).bit_length())
    limit = 2.0**bit_count - 1
    return (minimum, maximum) if 0 < maximum - minimum < MIN_USED_FRACTION * limit else (0.0, limit)


def scale_to_uint8(samples: np.ndarray, ranges: PixelRanges, file: object) -> np.ndarray:
    """Map the range of the samples' type to [0, 255]. A type without a fitted range uses `FULL_RANGES`."""
    sample_type: SampleType = "float" if samples.dtype.kind == "f" else "integer"
    low, high = (FULL_RANGES | ranges)[sample_type]
    values = (samples.clip(float(low), float(high)) - float(low)) / (high - low)
    is_clipped = (samples < low) | (samples > high)
    if sample_type in ranges and is_clipped.any() and not is_clipped.all():
        for extreme in (samples.min(), samples.max()):  # A distant no-data value is not a change of scale.
            if max(low - float(extreme), float(extreme) - high) > high - low:
                is_clipped &= samples != extreme
    clipped_fraction = is_clipped.mean()
    if clipped_fraction > CLIPPED_FRACTION_WARNING:
        message = (
            f"{file} has values from {samples.min():g} to {samples.max():g}, but the model was trained with "
            f"the range {low:g} to {high:g}"
        )
        if clipped_fraction > CLIPPED_FRACTION_ERROR or sample_type not in ranges:
            raise TensortreeError(f"{message}. Save it with the scale of the training images.")
        warnings.warn(f"{message}; {clipped_fraction:.0%} of its values are clipped", stacklevel=1)
    elif sample_type not in ranges and sample_type == "integer" and 0 < samples.max() < 2**12:
        warnings.warn(
            "images that use at most 12 bits are scaled as 16-bit, because the stored preprocessing has no "
            "pixel range. To keep their contrast, train a new run on them (with partial: true under init).",
            stacklevel=1,
        )
    return np.asarray(np.round(values.clip(0, 1) * 255), np.uint8)
