"""Parallel tempering as a Pyro MCMC kernel."""

from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor

from .._util.checks import positive_count
from .._util.memory import require_memory
from ..backends import Chains, Clamp
from ..core.machine import Machine
from ..sampling.starts import dispersed_given
from ..sampling.tempered_chains import TemperedChains, pilot_copies, tuned_path
from ..tracing.graph import ModelGraph
from ..tracing.site import refusal
from .gibbs_kernel import BlockGibbs, Scheme
from .machine_sampler import MachineSampler
from .sampler import WORKING_BYTES, Draws, Sampler, Target

_USUAL_RUNGS = 32  # assumed in the memory check, which comes before the pilot run


class ParallelTempering(BlockGibbs):
    r"""Block Gibbs on a ladder of models between independent units and the target, for separated modes.

    Rung $\beta$ has the coupling $\beta W$. After each sweep, the even or the odd pairs of neighbouring rungs
    are offered a swap in turn (Syed et al. 2022), so states travel the ladder rather than diffuse along it.
    The draws are those at $\beta = 1$. Warm-up moves the rungs until all swaps succeed equally often.
    The independent units at $\beta = 0$ are chosen so that the modes keep their weights along the ladder.

    >>> from pyro_rbm import RBM, VectorizedMCMC, to_arviz
    >>> mcmc = VectorizedMCMC(ParallelTempering(RBM(6, 4), rungs=5), num_samples=50, num_chains=8)
    >>> mcmc.run()
    >>> to_arviz(mcmc).sample_stats["swap_rate"].shape
    (8, 50, 4)

    Args:
        model: A Pyro model whose posterior is one RBM. Plates and observed units are allowed.
        sweeps: The sweeps of every rung between two draws.
        backend: As for `BlockGibbs`.
        rungs: The length of each chain's ladder. By default a short pilot run chooses it.
    """

    def __init__(
        self, model: Callable[..., Any], sweeps: int = 1, backend: str | None = None, rungs: int | None = None
    ) -> None:
        super().__init__(model, sweeps, backend)
        self.rungs = None if rungs is None else positive_count(rungs, "rungs", minimum=2)

    def scheme(self, graph: ModelGraph, names: list[str]) -> Scheme:
        raise refusal(
            graph.posterior_sites[-1].name,
            "makes the posterior other than one RBM, which is all that ParallelTempering can temper. "
            "Use BlockGibbs or GibbsNUTS.",
        )

    def machine_sampler(self, target: Target, starts: dict[str, Tensor]) -> Sampler:
        count, device = len(starts[target.visible]), target.machine.weight.device
        units = count * (self.rungs or _USUAL_RUNGS) * target.units
        require_memory(units * WORKING_BYTES, device, f"{count:,} ladders", "Use fewer chains or rungs.")
        return _TemperedSampler(target, starts, self.sweeps, self.rungs)


class _TemperedSampler(MachineSampler):
    chains: TemperedChains

    def __init__(self, target: Target, starts: dict[str, Tensor], sweeps: int, rungs: int | None) -> None:
        self.rungs = rungs
        super().__init__(target, starts, sweeps)

    def start(self, machine: Machine, v: Tensor, h: Tensor, clamp: Clamp) -> Chains:
        target, copies = self.target, pilot_copies(self.target.rows)
        starts = dispersed_given(target.machine, copies, target.rows, target.clamp, target.values)
        pilot = MachineSampler(target, {target.visible: starts}, 1).chains
        return TemperedChains(machine, v, h, clamp, tuned_path(pilot, target.rows, self.rungs))

    def advance(self, draws: int, keep: Collection[str], warmup: bool) -> Draws:
        if self.chains.adapting and not warmup:
            self.chains.ladder.trips.zero_()
        self.chains.adapting = warmup
        return super().advance(draws, keep, warmup)

    def stats(self, recorded: dict[str, Tensor]) -> dict[str, Tensor]:
        rate, beta, trips = (
            recorded[name].unflatten(0, (self.count, -1)) for name in ("swap_rate", "beta", "round_trips")
        )
        return {"swap_rate": rate.mean(1), "beta": beta[:, 0], "round_trips": trips.amin(1)}
