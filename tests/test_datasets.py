import gzip
import struct
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from pyro_rbm import datasets

IMAGES = np.random.default_rng(0).integers(256, size=(5, 28, 28), dtype=np.uint8)
LABELS = np.array([3, 1, 4, 1, 5], np.uint8)


@pytest.mark.parametrize("size", [1, 2, 4])
def test_bars_and_stripes_lists_each_pattern_once(size):
    images = datasets.bars_and_stripes(size)
    assert len(images) == len(images.unique(dim=0)) == 2 ** (size + 1) - 2
    for image in images.view(-1, size, size):
        assert (image == image[0]).all() or (image.T[0] == image.T).all()


@pytest.mark.parametrize(
    ("size", "error"), [(0, ValueError), (2.5, ValueError), (60, MemoryError), (5000, MemoryError)]
)
def test_impossible_sizes_are_refused(size, error):
    with pytest.raises(error, match="size"):
        datasets.bars_and_stripes(size)


def idx(array):
    return struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(IMAGES[:3])))
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(idx(LABELS[:3]))
    (tmp_path / "t10k-images.idx3-ubyte").write_bytes(idx(IMAGES[3:]))
    (tmp_path / "t10k-labels-idx1-ubyte").write_bytes(idx(LABELS[3:]))
    return tmp_path


def check(mnist):
    torch.testing.assert_close(mnist.train_images, torch.tensor(IMAGES[:3]).flatten(1) / 255)
    torch.testing.assert_close(mnist.test_images, torch.tensor(IMAGES[3:]).flatten(1) / 255)
    torch.testing.assert_close(mnist.train_labels, torch.tensor([3, 1, 4]))
    torch.testing.assert_close(mnist.test_labels, torch.tensor([1, 5]))


def test_mnist_is_read_from_a_folder(folder):
    check(datasets.mnist(str(folder)))


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("train-images-idx3-ubyte.gz", gzip.compress(idx(IMAGES), mtime=0)[:99], "truncated"),
        ("train-images-idx3-ubyte.gz", b"<html>", "truncated"),
        ("train-labels-idx1-ubyte", idx(LABELS)[:-1], "truncated"),
        ("train-labels-idx1-ubyte", b"", "truncated"),
        ("train-labels-idx1-ubyte", idx(LABELS), "3 train images but 5 labels"),
    ],
    ids=range(5),
)
def test_a_damaged_file_is_named(folder, name, content, words):
    (folder / name).write_bytes(content)
    with pytest.raises(ValueError, match=words):
        datasets.mnist(folder)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="train-images-idx3-ubyte"):
        datasets.mnist(tmp_path)


def test_mnist_is_downloaded_through_scikit_learn(monkeypatch):
    fetch = Mock(return_value=(IMAGES.reshape(5, -1).astype(int), LABELS.astype(str).astype(object)))
    monkeypatch.setattr("sklearn.datasets.fetch_openml", fetch)
    monkeypatch.setattr(datasets, "_MNIST_TRAINING_ROWS", 3)
    check(datasets.mnist())
    assert fetch.call_args.args == ("mnist_784",)
    fetch.side_effect = OSError("no route")
    with pytest.raises(ConnectionError, match="Pass a folder"):
        datasets.mnist()
