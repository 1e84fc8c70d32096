"""The image datasets of `train` and `autoencode`."""

from typing import NamedTuple

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from crossent.networks._idx import Images, read_idx_directory

_TEST_FRACTION = 0.2
_DIGITS_MAX_VALUE = 16


class Dataset(NamedTuple):
    name: str
    train: Images
    test: Images

    def format_description(self) -> str:
        return (
            f"{self.name}: {len(self.train.labels):,} training and {len(self.test.labels):,} test "
            f"images of {'×'.join(map(str, self.train.shape))} pixels"
        )

    def build_summary(self) -> dict[str, object]:
        return {
            "data": self.name,
            "training_examples": len(self.train.labels),
            "test_examples": len(self.test.labels),
        }


def load_images(directory: str | None, seed: int, max_examples: int | None) -> Dataset:
    """Load the digits or an IDX directory. Without test files, hold out a random fifth."""
    if directory is None:
        digits = load_digits()
        pixels = (digits.data / _DIGITS_MAX_VALUE).astype(np.float32)
        name, test = "scikit-learn's digits", None
        train = Images(pixels, digits.target, digits.images.shape[1:])
    else:
        name, (train, test) = directory, read_idx_directory(directory)
    if test is None:
        rows = np.arange(len(train.labels))
        if len(rows) < 2:
            raise ValueError(f"{name} has one image, so none can be held out for testing.")
        train, test = map(
            train.select_rows, train_test_split(rows, test_size=_TEST_FRACTION, random_state=seed)
        )
    return Dataset(name, train.select_rows(slice(max_examples)), test)
