import errno
import os
import struct
import zlib

import numpy as np
import pytest
from helpers import write_image_directory
from PIL import Image

from tensortree import TensortreeError, data
from tensortree.data import image_cache, image_decoding
from tensortree.data.image_files import load_prediction_images


def test_images_loads_one_directory_per_class(tmp_path):
    write_image_directory(tmp_path)
    for ignored_file in ["dark/Thumbs.db", "dark/._0.png", ".ipynb_checkpoints/0.png", "notes.txt"]:
        (tmp_path / ignored_file).parent.mkdir(exist_ok=True)
        (tmp_path / ignored_file).write_text("not an image")
    dataset = data.images(tmp_path, size=[6, 4])
    x, y = dataset.train
    assert dataset.labels == ["dark", "light"] and x.shape == (16, 6, 4, 3) and x.dtype == np.uint8
    assert ((x.mean((1, 2, 3)) > 128) == y).all() and np.bincount(dataset.validation[1]).tolist() == [2, 2]


def test_images_normalizes_mode_and_orientation(tmp_path):
    gray = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10 + 25
    image, exif = Image.fromarray(gray), Image.Exif()
    exif[274] = 6
    for name in "ab":
        (tmp_path / name).mkdir()
    image.save(tmp_path / "a/gray.PNG")
    image.convert("RGB").save(tmp_path / "a/rgb.bmp")
    image.convert("P").save(tmp_path / "a/palette.gif")
    image.convert("CMYK").save(tmp_path / "a/cmyk.tif")
    Image.fromarray(gray.astype(np.uint16) * 257).save(tmp_path / "b/16bit.png")
    Image.fromarray(np.dstack([0 * gray] * 3 + [255 - gray])).save(tmp_path / "b/alpha.png")
    image.rotate(90, expand=True).save(tmp_path / "b/rotated.jpg", exif=exif, quality=100)
    x = data.images(tmp_path, validation=0).train[0]
    assert x.shape == (7, 4, 6, 3) and np.abs(x.astype(int) - gray[..., None]).max() <= 2


def test_images_uses_cache_until_file_changes(tmp_path, monkeypatch):
    write_image_directory(tmp_path)
    first, decode_calls, decode = data.images(tmp_path), [], image_decoding._decode_image
    monkeypatch.setattr(
        image_decoding, "_decode_image", lambda *args: decode_calls.append(1) or decode(*args)
    )
    monkeypatch.setattr(image_cache, "MAX_IN_MEMORY_BYTES", 100)
    memory_mapped = data.images(tmp_path)
    assert not decode_calls and isinstance(memory_mapped.train[0], np.memmap)
    assert np.array_equal(memory_mapped.train[0], first.train[0])
    Image.new("RGB", (9, 9), "red").save(tmp_path / "dark/0.png")
    assert data.images(tmp_path, validation=0).train[0][0, 0, 0].tolist() == [255, 0, 0]


def test_images_uses_split_directories(tmp_path):
    for name, count in [("seg_Train", 5), ("dev", 2), ("test", 3)]:
        write_image_directory(tmp_path / name, count)
    dataset = data.images(tmp_path)
    assert [len(split[1]) for split in (dataset.train, dataset.validation, dataset.test)] == [10, 4, 6]
    (tmp_path / "test/dark").rename(tmp_path / "test/dim")
    with pytest.raises(TensortreeError, match="'dim' is not among"):
        data.images(tmp_path)


@pytest.mark.parametrize("byte_count", [0, 60])
def test_images_error_names_truncated_file(tmp_path, byte_count):
    write_image_directory(tmp_path)
    (tmp_path / "light/3.png").write_bytes((tmp_path / "light/3.png").read_bytes()[:byte_count])
    with pytest.raises(TensortreeError, match=r"light/3\.png cannot be read"):
        data.images(tmp_path)


def write_classes(root, arrays, suffix=".tif", write=lambda file, array: Image.fromarray(array).save(file)):
    for index, array in enumerate(arrays):
        (root / f"class{index}").mkdir()
        write(root / f"class{index}" / f"0{suffix}", array)


@pytest.mark.parametrize(
    ("dtype", "suffix", "low", "high"),
    [
        ("u2", ".png", 0, 1023),
        ("u2", ".pgm", 0, 4095),
        ("u2", ".tif", 0, 65_535),
        ("u2", ".png", 29_000, 30_000),
        ("i4", ".tif", 0, 255),
        ("i4", ".tif", -1000, 3000),
        ("f4", ".tif", 0, 1),
        ("f4", ".tif", 0, 255),
    ],
)
def test_images_scales_wide_samples_by_one_stored_range(tmp_path, dtype, suffix, low, high):
    arrays = np.linspace(low, high, 128).astype(dtype).reshape(2, 8, 8)
    write_classes(tmp_path, arrays, suffix)
    dataset = data.images(tmp_path, validation=0)
    assert np.abs(dataset.train[0][..., 0] - (arrays.astype(float) - low) / (high - low) * 255).max() < 0.501
    prediction_inputs = load_prediction_images(tmp_path / "class0", dataset.fitted)[0].train[0]
    assert np.array_equal(prediction_inputs, dataset.train[0][:1])


def encode_png_chunk(name, content):
    return struct.pack(">I", len(content)) + name + content + struct.pack(">I", zlib.crc32(name + content))


def write_wide_color_image(file, array):
    """Write 16-bit samples with several channels, which Pillow cannot save."""
    height, width, channel_count = array.shape
    content = array.astype(">u2").tobytes()
    if file.suffix == ".ppm":
        file.write_bytes(f"P6 {width} {height} 65535\n".encode() + content)
    elif file.suffix == ".png":
        header = struct.pack(">IIBBxxx", width, height, 16, {2: 4, 3: 2, 4: 6}[channel_count])
        rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in array))
        chunks = map(encode_png_chunk, [b"IHDR", b"IDAT", b"IEND"], [header, rows, b""])
        file.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))
    else:
        compression, content = (8, zlib.compress(content)) if file.suffix == ".tiff" else (1, content)
        tags = {
            256: width,
            257: height,
            258: 16,
            259: compression,
            262: 2,
            273: 110,
            277: 3,
            279: len(content),
        }
        entries = b"".join(struct.pack(">HHIHxx", tag, 3, 1, value) for tag, value in tags.items())
        file.write_bytes(b"MM\0*\0\0\0\x08\0\x08" + entries + bytes(4) + content)


@pytest.mark.parametrize(
    ("suffix", "color_count", "has_alpha"),
    [
        (".png", 3, False),
        (".png", 3, True),
        (".png", 1, True),
        (".ppm", 3, False),
        (".tif", 3, False),
        (".tiff", 3, False),
    ],
)
def test_images_keeps_contrast_of_12_bit_color(tmp_path, suffix, color_count, has_alpha):
    colors = np.random.default_rng(0).integers(4096, size=(2, 4, 6, color_count))
    arrays = np.concatenate([colors, np.full((2, 4, 6, int(has_alpha)), 65_535)], -1)
    write_classes(tmp_path, arrays, suffix, write_wide_color_image)
    assert np.abs(data.images(tmp_path, validation=0).train[0] - colors / 4095 * 255).max() < 0.501


def test_images_keeps_scale_of_stored_run_without_ranges(tmp_path):
    write_classes(tmp_path, np.full((2, 2, 2), 257 * 15, np.uint16))
    data.images(tmp_path, validation=0)  # the cache entry has another range
    with pytest.warns(UserWarning, match="scaled as 16-bit"):
        dataset = data.images(
            tmp_path, validation=0, fitted={"labels": ["class0", "class1"], "shape": [2, 2, 1]}
        )
    assert (dataset.train[0] == 15).all() and "ranges" not in dataset.fitted


def test_prediction_reports_values_outside_stored_range(tmp_path):
    write_classes(tmp_path, np.uint16([[[0, 0, 1023, 2000]], [[9000] * 4]]))
    fitted = {"labels": ["a", "b"], "shape": [1, 4, 1], "ranges": {"integer": [0, 1023]}}
    with pytest.warns(UserWarning, match="25% of its values are clipped"):
        dataset, _ = load_prediction_images(tmp_path / "class0", fitted)
    assert dataset.train[0].ravel().tolist() == [0, 0, 255, 255]
    with pytest.raises(TensortreeError, match="trained with the range 0 to 1023"):
        load_prediction_images(tmp_path / "class1", fitted)


@pytest.mark.parametrize(
    "suffix", [".jpg", ".png", ".trailing.png", ".webp", ".avif", ".tif", ".wide.tif", ".wide.png"]
)
def test_images_applies_orientation_to_shape_and_pixels(tmp_path, suffix):
    upright = np.zeros((16, 32), np.uint8)
    upright[:8, :16] = 255
    exif = Image.Exif()
    exif[274] = 6

    def write_rotated(file, array):
        image = Image.fromarray(np.rot90(array.astype("u2") * 257 if "wide" in suffix else array))
        if "trailing" not in suffix:
            return (
                image.save(file, exif=exif, quality=100)
                if "tif" not in suffix
                else image.save(file, exif=exif)
            )
        image.save(file)
        content = file.read_bytes()
        file.write_bytes(content[:-12] + encode_png_chunk(b"eXIf", exif.tobytes()[6:]) + content[-12:])

    write_classes(tmp_path, [upright] * 2, suffix, write_rotated)
    x = data.images(tmp_path, validation=0).train[0]
    assert x.shape[1:3] == (16, 32) and np.array_equal(x[0, ..., 0] > 128, upright > 128)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_images_overrides_pillow_pixel_limit(tmp_path, monkeypatch):
    write_classes(tmp_path, np.zeros((2, 10, 10), np.uint8))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert data.images(tmp_path, validation=0).train[0].shape == (2, 10, 10, 1)
    assert Image.MAX_IMAGE_PIXELS == 10
    monkeypatch.setattr(image_decoding, "MAX_PIXEL_COUNT", 99)
    with pytest.raises(TensortreeError, match="10x10 exceeds 99 pixels"):
        data.images(tmp_path, size=4, validation=0)


def test_images_error_names_broken_link(tmp_path):
    write_image_directory(tmp_path)
    (tmp_path / "dark/link.png").symlink_to("missing.png")
    with pytest.raises(TensortreeError, match=r"cannot read .*link\.png"):
        data.images(tmp_path)


@pytest.mark.parametrize("failure", ["not a directory", "full", "full during write", "truncated entry"])
@pytest.mark.parametrize("max_in_memory_bytes", [100, 2**29])
def test_images_loads_despite_cache_failure(tmp_path, monkeypatch, failure, max_in_memory_bytes):
    write_image_directory(tmp_path / "pets", 40)
    expected = data.images(tmp_path / "pets")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(image_cache, "MAX_IN_MEMORY_BYTES", max_in_memory_bytes)

    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if failure == "not a directory":
        (tmp_path / "cache").touch()
    elif failure == "full":
        usage = image_cache.shutil.disk_usage(tmp_path)._replace(free=0)
        monkeypatch.setattr(image_cache.shutil, "disk_usage", lambda _: usage)
    elif failure == "full during write":
        monkeypatch.setattr(os, "fsync", raise_disk_full)
    else:
        data.images(tmp_path / "pets")
        for entry in (tmp_path / "cache/tensortree/images").iterdir():
            os.truncate(entry, 10)
    actual = data.images(tmp_path / "pets")
    assert np.array_equal(actual.train[0], expected.train[0])
    assert np.array_equal(actual.validation[0], expected.validation[0])
    assert failure == "truncated entry" or not list(tmp_path.glob("cache/tensortree/images/*"))


@pytest.mark.parametrize("timestamps", ["unchanged", "old"])
def test_cache_follows_edited_replaced_and_moved_images(tmp_path, monkeypatch, timestamps):
    write_classes(tmp_path, np.uint8([[[10]], [[20]]]), ".bmp")
    if timestamps == "old":
        monkeypatch.setattr(image_cache, "TIMESTAMP_RESOLUTION_NS", -(10**12))
    else:  # a file system with coarse timestamps and without inode numbers
        version = image_cache._FileVersion.from_path(tmp_path)._replace(modified_ns=2**62)
        monkeypatch.setattr(image_cache._FileVersion, "from_path", lambda _: version)

    def load_pixels():
        return data.images(tmp_path, validation=0).train[0].ravel().tolist()

    assert load_pixels() == [10, 20]
    for source, destination in [("class0", "swap"), ("class1", "class0"), ("swap", "class1")]:
        (tmp_path / source).rename(tmp_path / destination)
    assert load_pixels() == [20, 10]
    Image.new("L", (1, 1), 30).save(tmp_path / "class0/0.bmp")
    os.utime(tmp_path / "class0/0.bmp", ns=(0, 0))
    assert load_pixels() == [30, 10]


def test_cache_discards_images_edited_during_decoding(tmp_path, monkeypatch):
    write_classes(tmp_path, np.uint8([[[10]], [[20]]]), ".bmp")
    file, decode = tmp_path / "class0/0.bmp", image_decoding._decode_image
    original_content = file.read_bytes()

    def edit_and_decode(*arguments):
        Image.new("L", (2, 2), 99).save(file)
        os.utime(file, ns=(0, 0))
        return decode(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(image_decoding, "_decode_image", edit_and_decode)
        data.images(tmp_path, validation=0)
    file.write_bytes(original_content)
    assert data.images(tmp_path, validation=0).train[0].ravel().tolist() == [10, 20]


@pytest.mark.parametrize(
    ("dtype", "maximum", "outlier", "row_count"), [("uint16", 1023, 65_535, 1), ("float32", 1, -9999, 10)]
)
def test_outlier_pixels_do_not_reduce_contrast(tmp_path, dtype, maximum, outlier, row_count):
    samples = (np.random.default_rng(0).random((2, 16, 16)) * maximum).astype(dtype)
    samples[0, :row_count, :row_count] = outlier
    for label, image in zip("ab", samples, strict=True):
        (tmp_path / label).mkdir()
        Image.fromarray(image).save(tmp_path / label / "0.tif")
    pixels = data.images(tmp_path, validation=0).train[0][..., 0]
    np.testing.assert_allclose(pixels, (samples / maximum).clip(0, 1) * 255, atol=0.51)
