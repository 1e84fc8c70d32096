"""Read labelled images from a directory of IDX files, the format of MNIST."""

import gzip
import re
import zlib
from math import prod
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_IMAGES, MAX_PIXELS, MAX_VALUES = 5_000_000, 65_536, 1_000_000_000

_UNSIGNED_BYTES = b"\x00\x00\x08"
_FILE_NAME_PATTERN = re.compile(
    r"(train|t10k|test)[-_.](images|labels)[-_.]idx\d[-_.]ubyte(\.gz)?$", re.I
)


class Images(NamedTuple):
    # Shape (image_count, pixel_count), with values in [0, 1].
    pixels: NDArray[np.float32]
    labels: NDArray[Any]
    shape: tuple[int, ...]

    def select_rows(self, rows: slice | NDArray[np.intp]) -> Images:
        return Images(self.pixels[rows], self.labels[rows], self.shape)


def read_idx_directory(directory: str | PathLike[str]) -> tuple[Images, Images | None]:
    """Return the training images, and the test images if the directory has any."""
    directory = Path(directory)
    if not directory.is_dir():
        problem = "is not a directory" if directory.exists() else "does not exist"
        raise ValueError(f"{directory} {problem}. Pass a directory of IDX files, such as MNIST's.")
    paths: dict[tuple[bool, str], Path] = {}
    for path in sorted(directory.iterdir()):
        # Skip hidden files, such as the "._" metadata files that macOS adds to archives.
        if (
            (match := _FILE_NAME_PATTERN.search(path.name))
            and path.is_file()
            and path.name[0] != "."
        ):
            first = paths.setdefault((match[1].lower() == "train", match[2].lower()), path)
            if path.name not in (first.name, first.name + ".gz"):
                raise ValueError(
                    f"{directory} contains both {first.name} and {path.name}. Keep one."
                )

    def read_split(is_training: bool) -> Images:
        for kind, rank in ("images", 3), ("labels", 1):
            if (is_training, kind) not in paths:
                name = f"{'train' if is_training else 't10k'}-{kind}-idx{rank}-ubyte"
                raise ValueError(f"{directory} has no file {name} or {name}.gz.")
        return _read_labelled_images(paths[is_training, "images"], paths[is_training, "labels"])

    train = read_split(is_training=True)
    test = None if all(is_training for is_training, _ in paths) else read_split(is_training=False)
    if test and test.shape != train.shape:
        raise ValueError(
            f"{directory}: training images have shape {train.shape}, but test images {test.shape}."
        )
    return train, test


def _read_labelled_images(images_path: Path, labels_path: Path) -> Images:
    labels, images = read_idx(labels_path, rank=1), read_idx(images_path, rank=3)
    if len(images) != len(labels):
        raise ValueError(
            f"{images_path} has {len(images):,} images, but {labels_path.name} has "
            f"{len(labels):,} labels."
        )
    pixels = np.divide(images.reshape(len(images), -1), 255, dtype=np.float32)
    return Images(pixels, labels, images.shape[1:])


def read_idx(path: Path, rank: int) -> NDArray[np.uint8]:
    """Read an array of unsigned bytes. The declared size is checked before the data is read."""
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            header = file.read(4 + 4 * rank)
            if header[:4] != _UNSIGNED_BYTES + bytes([rank]) or len(header) < 4 + 4 * rank:
                raise ValueError(f"{path} is not an IDX file of {rank}-dimensional unsigned bytes.")
            shape = np.frombuffer(header[4:], ">u4").tolist()
            _check_size(path, shape)
            content = file.read(prod(shape) + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is not a valid gzip file: {error}.") from None
    if len(content) != prod(shape):
        comparison = "less" if len(content) < prod(shape) else "more"
        raise ValueError(
            f"{path} contains {comparison} than the {prod(shape):,} bytes that it declares."
        )
    return np.frombuffer(content, np.uint8).reshape(shape)


def _check_size(path: Path, shape: list[int]) -> None:
    if 0 in shape:
        raise ValueError(f"{path} is empty.")
    for count, limit, unit in (
        (shape[0], MAX_IMAGES, "images"),
        (prod(shape[1:]), MAX_PIXELS, "pixels per image"),
        (prod(shape), MAX_VALUES, "pixels in total"),
    ):
        if count > limit:
            raise ValueError(f"{path} declares {count:,} {unit}. The limit is {limit:,}.")
