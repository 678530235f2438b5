"""Loaders for the real data sets, a timer, and Markdown tables."""

import argparse
import gzip
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pyro_rbm import RBM

OUTPUT = Path(__file__).parent / "output"
PICTURES = Path(__file__).parents[1] / "docs" / "images"


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument(
        "data", type=Path, help="the folder of data sets, laid out as docs/results/index.md says"
    )
    return result


def binarized_mnist(folder: Path) -> dict[str, np.ndarray]:
    with np.load(folder / "mnist/binarized_mnist.npz") as splits:
        return {name: np.unpackbits(splits[name], axis=1) for name in ("train", "valid", "test")}


def density(folder: Path, name: str) -> dict[str, np.ndarray]:
    return {
        split: np.loadtxt(folder / f"density/{name}.{split}.data.gz", np.uint8, delimiter=",")
        for split in ("train", "valid", "test")
    }


def haplotypes(folder: Path) -> np.ndarray:
    with gzip.open(folder / "bio/805_SNP_1000G_real.hapt.gz", "rt") as lines:
        return np.loadtxt(lines, np.uint8, usecols=range(2, 807))


def published(
    folder: Path, name: str = "salakhutdinov_mnist_cd25_h500", dtype: torch.dtype = torch.float32
) -> RBM:
    with np.load(folder / f"models/{name}.npz") as arrays:
        return RBM.from_weights(*(arrays[key] for key in ("W", "visible_bias", "hidden_bias"))).to(dtype)


def seconds(call: Callable[[], object], repeats: int = 1) -> float:
    """The shortest wall time of `repeats` calls."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    """The result of one call, and its wall time."""
    results = []
    time_taken = seconds(lambda: results.append(call()))
    return results[0], time_taken


def table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Print each row as soon as it is computed."""
    header = list(header)
    print("\n| " + " | ".join(header) + " |\n|" + " --- |" * len(header), flush=True)
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
