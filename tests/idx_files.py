"""Write image datasets in the IDX format."""

import gzip

import numpy as np
from sklearn.datasets import load_digits


def write_idx(path, array, declared_shape=None):
    shape = np.array(declared_shape or array.shape, ">u4")
    content = bytes([0, 0, 8, len(shape)]) + shape.tobytes() + np.uint8(array).tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def write_digits(directory):
    """Write 300 training and 100 test digits of 8×7 pixels, and return `directory`."""
    digits = load_digits()
    directory.mkdir(exist_ok=True)
    for split, rows in ("train", slice(300)), ("t10k", slice(300, 400)):
        write_idx(directory / f"{split}-images-idx3-ubyte.gz", 15 * digits.images[rows, :, :7])
        write_idx(directory / f"{split}-labels-idx1-ubyte.gz", digits.target[rows])
    return directory
