"""In-painting and denoising of MNIST test digits under the published 784×500 RBM, in Pyro syntax."""

import time
from collections.abc import Callable

import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyro_rbm import BlockGibbs, VectorizedMCMC, evidence

from .common import PICTURES, binarized_mnist, parser, published, table

IMAGES, SHOWN, CHAINS, FLIP = 100, 14, 4, 0.15


def flipped(v: Tensor) -> dist.Distribution:
    return dist.Bernoulli(FLIP + (1 - 2 * FLIP) * v)


def posterior(model: Callable[..., object], data: Tensor, sweeps: int) -> tuple[Tensor, float]:
    """Draws of the clean images with shape (draw, image, pixel), and the seconds that they took."""
    start = time.perf_counter()
    mcmc = VectorizedMCMC(
        BlockGibbs(model, sweeps), 50, 50, num_chains=CHAINS, save_params=["v"], disable_progbar=True
    )
    mcmc.run(data)
    return mcmc.get_samples()["v"], time.perf_counter() - start


def picture(name: str, rows: dict[str, Tensor]) -> None:
    figure, panels = plt.subplots(len(rows), figsize=(8, 0.58 * len(rows)), layout="constrained")
    colours = plt.get_cmap("gray_r").with_extremes(bad="#f4c7a1")
    for panel, (label, images) in zip(panels, rows.items()):
        panel.imshow(torch.cat(list(images[:SHOWN].view(-1, 28, 28)), 1), cmap=colours, vmin=0, vmax=1)
        panel.set(xticks=[], yticks=[])
        panel.set_ylabel(label, rotation=0, ha="right", va="center", fontsize=9)
    PICTURES.mkdir(exist_ok=True)
    figure.savefig(PICTURES / f"{name}.png", dpi=110)


def main() -> None:
    folder = parser(__doc__).parse_args().data
    pyro.set_rng_seed(0)
    rbm, splits = published(folder), binarized_mnist(folder)
    clean = torch.tensor(splits["test"])[torch.randperm(len(splits["test"]))[:IMAGES]].float()
    pixel_means = torch.tensor(splits["train"].mean(0)).float()

    def declared(noisy: Tensor) -> None:
        with pyro.plate("images", len(noisy)):
            evidence("noisy", flipped, rbm.marginal(), obs=noisy)

    def undeclared(noisy: Tensor) -> None:
        with pyro.plate("images", len(noisy)):
            pyro.sample("noisy", flipped(rbm.marginal()).to_event(1), obs=noisy)

    holed = clean.clone()
    holed.view(-1, 28, 28)[0::2, 10:18] = torch.nan
    holed.view(-1, 28, 28)[1::2, :, 14:] = torch.nan
    noisy = flipped(clean).sample()
    pixelwise = (pixel_means.logit(1e-4) + (2 * noisy - 1) * torch.tensor(1 - FLIP).logit()).sigmoid()
    everything = torch.ones_like(clean).bool()

    def row(
        task: str, scored: Tensor, given: Tensor, baseline: Tensor, model: object, sweeps: int
    ) -> list[str]:
        draws, seconds = posterior(model, given, sweeps)
        if model is not undeclared:
            shown = {"original": clean, "observed": given, "one draw": draws[-1], "mean": draws.mean(0)}
            picture("inpainting" if model is rbm else "denoising", shown)
        wrong = [f"{(x.round() != clean)[scored].float().mean():.2%}" for x in (baseline, draws.mean(0))]
        return [task, *wrong, f"{100 * sweeps:,}", f"{seconds:.1f}"]

    table(
        ["task", "wrong pixels, independent prior", "wrong pixels, RBM prior", "sweeps", "seconds"],
        (
            row(*task)
            for task in [
                ("in-painting, on the hidden pixels", holed.isnan(), holed, pixel_means, rbm, 10),
                ("denoising, with `evidence`", everything, noisy, pixelwise, declared, 10),
                ("denoising, with `pyro.sample`", everything, noisy, pixelwise, undeclared, 1),
            ]
        ),
    )


if __name__ == "__main__":
    main()
