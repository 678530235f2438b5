"""Data sets to learn on. Every image is a flat row of values in [0, 1]."""

import gzip
import math
import os
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ._util.checks import positive_count
from ._util.memory import require_memory

_MNIST_TRAINING_ROWS = 60_000


class MNIST(NamedTuple):
    """Images of shape `(rows, 784)` with grey levels in [0, 1], and their labels from 0 to 9."""

    train_images: Tensor
    train_labels: Tensor
    test_images: Tensor
    test_labels: Tensor


def bars_and_stripes(size: int = 4) -> Tensor:
    r"""Each square binary image whose rows, or whose columns, are all constant.

    There are $2^{\text{size} + 1} - 2$ of them, so the best mean log-likelihood is minus the log of that.

    >>> bars_and_stripes(4).shape
    torch.Size([30, 16])
    """
    size = positive_count(size, "size")
    needed = 2.0 ** min(size + 1, 512) * size**2 * 8
    require_memory(needed, torch.device("cpu"), f"Bars and stripes of size {size}", "Choose a smaller size.")
    lines = (torch.arange(2**size)[:, None] >> torch.arange(size) & 1).to(torch.get_default_dtype())
    # The blank image and the full one are both bars and stripes, and count once.
    return torch.cat([lines.repeat_interleave(size, 1), lines[1:-1].repeat(1, size)])


def digits() -> tuple[Tensor, Tensor]:
    """scikit-learn's 1,797 handwritten digits of 8 × 8 grey levels, and their labels. Needs no download.

    >>> images, labels = digits()
    >>> images.shape, images.max().item(), labels[:3]
    (torch.Size([1797, 64]), 1.0, tensor([0, 1, 2]))
    """
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    return _labelled(images, labels, white=16)


def mnist(folder: str | os.PathLike[str] | None = None) -> MNIST:
    """The 60,000 training and 10,000 test digits of LeCun, Cortes and Burges.

    Args:
        folder: Holds the four idx files, such as `train-images-idx3-ubyte`, gzipped or not. By default
            scikit-learn downloads the data from OpenML, and keeps it for the next call.
    """
    if folder is None:
        from sklearn.datasets import fetch_openml

        try:
            download = fetch_openml("mnist_784", version=1, return_X_y=True, as_frame=False)
        except OSError as error:
            raise ConnectionError(
                f"MNIST could not be downloaded ({error}). Pass a folder that holds its four idx files."
            ) from error
        images, labels = _labelled(download[0], download[1], white=255)
        cut = _MNIST_TRAINING_ROWS
        return MNIST(images[:cut], labels[:cut], images[cut:], labels[cut:])
    return MNIST(*_split(Path(folder), "train"), *_split(Path(folder), "t10k"))


def _labelled(images: np.ndarray, labels: np.ndarray, white: int) -> tuple[Tensor, Tensor]:
    levels = torch.tensor(images, dtype=torch.get_default_dtype())
    return levels.flatten(1).div_(white), torch.tensor(labels.astype(np.int64))


def _split(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    images, labels = _read_idx(folder, f"{split}-images", 3), _read_idx(folder, f"{split}-labels", 1)
    if len(images) != len(labels):
        raise ValueError(
            f"{folder} has {len(images):,} {split} images but {len(labels):,} labels. Download them again."
        )
    return _labelled(images, labels, white=255)


def _read_idx(folder: Path, stem: str, dimensions: int) -> np.ndarray:
    names = [f"{stem}{joint}idx{dimensions}-ubyte{suffix}" for joint in "-." for suffix in ("", ".gz")]
    path = next((folder / name for name in names if (folder / name).is_file()), None)
    if path is None:
        raise FileNotFoundError(
            f"{folder} has neither {names[0]} nor {names[1]}. Pass the folder of MNIST's four idx files, or "
            "none to download them."
        )
    damaged = ValueError(f"{path} is truncated, or is not an idx file of bytes. Download it again.")
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        magic, *shape = struct.unpack_from(f">{dimensions + 1}I", content)
    except (gzip.BadGzipFile, EOFError, zlib.error, struct.error):
        raise damaged from None
    values = np.frombuffer(content, np.uint8, offset=4 * (dimensions + 1))
    if magic != 0x800 + dimensions or len(values) != math.prod(shape):
        raise damaged
    return values.reshape(shape)
