"""The diagnostics and tempering on real models."""

from pathlib import Path
from typing import Any

import pyro
import torch
from sklearn.cluster import KMeans

from pyro_rbm import (
    RBM,
    BlockGibbs,
    ParallelTempering,
    Redrawn,
    VectorizedMCMC,
    coupling_bound,
    diagnose,
    fit,
    sample,
)

from .common import haplotypes, parser, published, seconds, table

CLUSTERS = 3


def finished(
    kernel: BlockGibbs, draws: int, warmup: int | str, chains: int, **options: Any
) -> VectorizedMCMC:
    mcmc = VectorizedMCMC(kernel, draws, warmup, num_chains=chains, disable_progbar=True, **options)
    mcmc.run()
    return mcmc


def verdict(mcmc: VectorizedMCMC) -> list[object]:
    report = diagnose(mcmc)
    time = f"{'' if report.converged else '≥ '}{report.autocorrelation_time:,.0f}"
    return [report.converged, report.burn_in, time]


def verdicts(folder: Path) -> None:
    rbm, rows = published(folder), []
    for sweeps, draws, warmup in ((1, 250, 250), (1, 500, 0), (20, 125, 125), (20, 1000, "auto")):
        mcmc = finished(BlockGibbs(rbm, sweeps), draws, warmup, 256, save_params=[])
        automatic = " (auto)" * (warmup == "auto")
        rows.append([f"{mcmc.warmup_steps * sweeps:,}{automatic}", f"{draws * sweeps:,}", *verdict(mcmc)])
    table(["Warm-up sweeps", "Kept sweeps", "`converged`", "`burn_in`", "Autocorrelation time"], rows)
    first, second = (seconds(lambda: sample(rbm, 64, progress=False)) for _ in range(2))
    print(f"\n`sample(rbm, 64)`: {first:.1f} s with its test, and {second:.1f} s after that.")


def coupling(folder: Path) -> None:
    print(f"\n{coupling_bound(published(folder), pairs=10, max_sweeps=20_000, progress=False)}")


def mode_changes(scores: torch.Tensor, centres: torch.Tensor) -> int:
    """Moves from one cluster's core to another's, so that dithering at a border does not count."""
    distance, nearest = torch.cdist(scores, centres[None]).min(-1)
    inside = distance < torch.pdist(centres).min() / 3
    return sum(int(labels[core].diff().count_nonzero()) for labels, core in zip(nearest, inside))


def shares(scores: torch.Tensor, centres: torch.Tensor) -> str:
    labels = torch.cdist(scores.flatten(0, -2), centres).argmin(1)
    return ", ".join(f"{share:.3f}" for share in labels.bincount(minlength=CLUSTERS) / len(labels))


def tempering(folder: Path) -> None:
    data = torch.from_numpy(haplotypes(folder)).float()
    axes = torch.linalg.svd(data - data.mean(0), full_matrices=False).Vh[:2].T
    clusters = KMeans(CLUSTERS, n_init=10, random_state=0).fit((data @ axes).numpy())
    centres, rbm = torch.from_numpy(clusters.cluster_centers_), RBM(805, 100)
    fit(rbm, data, method=Redrawn(), progress=False)
    # Both samplers start in equilibrium, so that a slide out of a start is not counted as mixing.
    starts = {"v": finished(ParallelTempering(rbm), 1, 4000, 32, save_warmup=False).get_samples()["v"]}
    rows = []
    for kernel, draws, warmup in ((BlockGibbs(rbm, 50), 3000, 0), (ParallelTempering(rbm), 4000, 500)):
        mcmc = VectorizedMCMC(kernel, draws, warmup, starts, 32, disable_progbar=True, save_params=["v"])
        time = seconds(mcmc.run)
        scores = mcmc.get_samples(group_by_chain=True)["v"] @ axes
        changes, (converged, _, correlation) = mode_changes(scores, centres), verdict(mcmc)
        speed = [f"{time:.1f} s", changes, f"{changes / time:.1f}"]
        rows.append([type(kernel).__name__, *speed, shares(scores, centres), correlation, converged])
    columns = ["Time", "Mode changes", "A second", "Shares of the modes", "Autocorrelation time"]
    table(["Kernel", *columns, "`converged`"], rows)
    print("\nShares in the data:", shares(data @ axes, centres))


def main() -> None:
    parts = {part.__name__: part for part in (verdicts, coupling, tempering)}
    options = parser(__doc__)
    options.add_argument("--only", choices=list(parts), nargs="+", default=list(parts))
    arguments = options.parse_args()
    for name in arguments.only:
        pyro.set_rng_seed(2027)
        parts[name](arguments.data)


if __name__ == "__main__":
    main()
