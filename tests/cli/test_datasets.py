import gzip

import numpy as np
import pytest
from idx_files import write_idx
from sklearn.datasets import load_digits

from crossent.networks._idx import read_idx_directory

IMAGES, LABELS = "train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"


@pytest.mark.parametrize(
    "layout", ["gzip", "uncompressed", "both", "dotted", "prefixed", "macOS metadata"]
)
def test_idx_directory_layouts_load_equal_images(idx_directory, layout):
    for path in list(idx_directory.iterdir()):
        content = gzip.decompress(path.read_bytes())
        if layout in ("uncompressed", "both"):
            path.with_suffix("").write_bytes(content)
        if layout == "dotted":
            path.with_name(path.stem.replace("-idx", ".idx")).write_bytes(content)
        if layout in ("uncompressed", "dotted"):
            path.unlink()
        if layout == "prefixed":
            path.rename(idx_directory / ("emnist-digits-" + path.name.replace("t10k", "test")))
        if layout == "macOS metadata":
            path.with_name("._" + path.name).write_bytes(b"resource fork")
    train, test = read_idx_directory(idx_directory)
    digits = load_digits()
    expected = digits.images[:300, :, :7].reshape(300, 56) * 15 / 255
    np.testing.assert_allclose(train.pixels, expected, rtol=1e-7)
    np.testing.assert_array_equal(test.labels, digits.target[300:400])
    assert train.shape == (8, 7)


def test_a_fifth_is_held_out_where_there_are_no_test_files(run_command, idx_directory):
    def get_split_sizes():
        result = run_command("train", str(idx_directory), "--json", "--epochs", "1")
        return result["training_examples"], result["test_examples"]

    assert get_split_sizes() == (300, 100)
    for path in list(idx_directory.glob("t10k*")):
        path.unlink()
    assert get_split_sizes() == (240, 60)


@pytest.mark.parametrize(
    ("shape", "declared", "message"),
    [
        ((1,), (2**32 - 1, 8, 7), "4,294,967,295 images. The limit"),
        ((1,), (1, 2**31, 2**31), "pixels per image. The limit"),
        ((1,), (4_000_000, 28, 28), "pixels in total. The limit"),
        ((0, 8, 7), None, "is empty"),
        ((299, 8, 7), (300, 8, 7), "contains less"),
        ((301, 8, 7), (300, 8, 7), "contains more"),
        ((299, 8, 7), None, "299 images, but train-labels-idx1-ubyte.gz has 300"),
        ((300, 7, 8), None, "but test images (8, 7)"),
        ((300,), None, "not an IDX file of 3-dimensional"),
    ],
)
def test_invalid_sizes_are_rejected(run_expecting_error, idx_directory, shape, declared, message):
    write_idx(idx_directory / IMAGES, np.zeros(shape), declared)
    assert message in run_expecting_error("train", str(idx_directory))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda content: content[:-100], "not a valid gzip file"),
        (lambda content: content[:-8] + bytes(8), "not a valid gzip file"),
        (lambda content: b"<html>Not found</html>", "not a valid gzip file"),
        (lambda content: b"", "not an IDX file"),
    ],
)
def test_corrupt_files_are_rejected(run_expecting_error, idx_directory, corrupt, message):
    (idx_directory / IMAGES).write_bytes(corrupt((idx_directory / IMAGES).read_bytes()))
    line = run_expecting_error("autoencode", str(idx_directory))
    assert message in line
    assert IMAGES in line


def test_errors_name_missing_and_conflicting_files(run_expecting_error, idx_directory):
    assert "is not a directory" in run_expecting_error("train", str(idx_directory / IMAGES))
    (idx_directory / "t10k-labels-idx1-ubyte.gz").unlink()
    assert "no file t10k-labels-idx1-ubyte" in run_expecting_error("train", str(idx_directory))
    (idx_directory / f"other-{LABELS}").touch()
    assert f"both other-{LABELS} and {LABELS}" in run_expecting_error("train", str(idx_directory))
