"""Many chains in one process, with a true chain dimension."""

import copy
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Literal

import pyro
import torch
from pyro.infer.mcmc.api import MCMC, AbstractMCMC
from torch import Tensor

from .._util.checks import positive_count
from .._util.distributed import Ranks
from .._util.memory import require_memory
from .._util.modes import ordinary_torch
from .._util.progress import progress_bar
from ..data.arrays import SOFT
from ..data.rows import Rows
from ..models.rbm import RBM
from ..sampling.burn_in import until_converged
from .result import MCMCResult, same_starts, shared_starts, stretch_length
from .sampler import WORKING_BYTES, Draws, VectorizedKernel
from .sharded import ShardedSampler
from .site_series import Functions, evaluated, merged, site_series, stacked
from .summary import print_summary, statistics

_SERIES_BYTES = 32  # recorded for each draw of each chain
_PASSING = 2**27  # bytes of draws that are made only for a user's function, and dropped
_DATA_STARTS = 1024  # the most rows of `start_data` that are read


class VectorizedMCMC(MCMC):
    """Pyro's `MCMC` for this package's kernels, running all chains at once from dispersed starts.

    A binary draw is stored in a byte, and handed out in its site's own dtype. The warm-up is kept, and a few series
    that expose slow modes are recorded at every draw, so `diagnose` works even if no site is saved.

    >>> from pyro_rbm import RBM, BlockGibbs
    >>> mcmc = VectorizedMCMC(BlockGibbs(RBM(6, 4)), num_samples=100, warmup_steps="auto", num_chains=64)
    >>> mcmc.run()
    >>> mcmc.get_samples(group_by_chain=True)["v"].shape
    torch.Size([64, 100, 6])

    Args:
        kernel: `BlockGibbs`, `ParallelTempering` or `GibbsNUTS`.
        num_samples: The draws of each chain.
        warmup_steps: The draws before those; as many by default. `"auto"` runs until the burn-in test passes.
        initial_params: Starts of shape (chain, *site shape), or of the site's own shape for all chains.
        num_chains: From 1 to as many as fit in memory.
        hook_fn: Called as `hook_fn(kernel, sites, stage, i)` after each draw, with (chain, ...) sites.
        mp_context: Unused, since there is one process.
        disable_progbar: Hide the progress bar.
        disable_validation: As in Pyro.
        transforms: Must be None: draws are always in the sites' own support.
        save_params: The sites to keep. The default is all, and `[]` keeps only the series.
        series: Further series by name. Each is a function from a dict of sites, with shape (draws, ...),
            to one number for each draw.
        start_data: Rows of visible values, at which some of the chains start.
        save_warmup: Whether to keep the sites during warm-up. The series are always kept.
        max_warmup_steps: The budget of `"auto"`, which warns if it ends first.

    Attributes:
        warmup_steps: After a run, the number that were made.
        warmed_up: Whether `"auto"` passed its test, or None for a fixed warm-up.
    """

    def __init__(
        self,
        kernel: Any,
        num_samples: int,
        warmup_steps: int | Literal["auto"] | None = None,
        initial_params: dict[str, Any] | None = None,
        num_chains: int = 1,
        hook_fn: Callable[[Any, dict[str, Tensor], str, int], object] | None = None,
        mp_context: str | None = None,
        disable_progbar: bool = False,
        disable_validation: bool | None = True,
        transforms: None = None,
        save_params: Collection[str] | None = None,
        *,
        series: Functions | None = None,
        start_data: Any = None,
        save_warmup: bool = True,
        max_warmup_steps: int = 16_384,
    ) -> None:
        if not isinstance(kernel, VectorizedKernel):
            raise TypeError(
                f"VectorizedMCMC runs BlockGibbs, ParallelTempering and GibbsNUTS, "
                f"not {type(kernel).__name__}. Wrap a model in one of those, or use pyro.infer.MCMC."
            )
        if transforms:
            raise ValueError("VectorizedMCMC takes no transforms: its draws are in the sites' own support.")
        AbstractMCMC.__init__(self, kernel, positive_count(num_chains, "num_chains"), {})
        self.num_samples = positive_count(num_samples, "num_samples")
        self.warmup_steps: Any = num_samples if warmup_steps is None else warmup_steps
        if self.warmup_steps != "auto":
            positive_count(self.warmup_steps, 'warmup_steps, unless it is "auto",', minimum=0)
        self.max_warmup_steps = positive_count(max_warmup_steps, "max_warmup_steps")
        self.initial_params, self.start_data, self.hook_fn = initial_params, start_data, hook_fn
        self.save_params = [save_params] if isinstance(save_params, str) else save_params
        self.series, self.save_warmup = dict(series or {}), save_warmup
        self.disable_progbar, self.disable_validation = disable_progbar, disable_validation
        self.warmed_up: bool | None = None
        self._automatic = self.warmup_steps == "auto"
        self._run: MCMCResult | None = None

    # Running

    def run(self, *args: Any, **kwargs: Any) -> None:
        """Start the chains afresh, warm them up and draw. The arguments are the model's."""
        self._args, self._kwargs, self._run = args, kwargs, None
        fixed = 0 if self._automatic else self.warmup_steps
        with self._isolated():
            self.kernel.setup(self.max_warmup_steps if self._automatic else fixed, *args, **kwargs)
            self._kernel = kernel = copy.copy(self.kernel)  # the user may set theirs up for another run
            saved = kernel.sites if self.save_params is None else self.save_params
            self._keep = self._known(saved, "save_params")
            self._require_memory(fixed, self.num_samples, starting=True)
            (starts, superchains), ranks = self._starts(), Ranks.current()
            self._sampler = (
                ShardedSampler(kernel, starts, ranks) if ranks.size > 1 else kernel.sampler(starts)
            )
            state = self._sampler.state()
            self._began = {n: state[n].to(site.storage, copy=True) for n, site in kernel.sites.items()}
            self._run = run = MCMCResult(kernel, kernel.sites, superchains, dispersed=not self.initial_params)
            with self._bar(None if self._automatic else fixed + self.num_samples) as bar:
                if self._automatic:
                    self._warm_up_until_converged(run, bar)
                else:
                    self._advance(run, fixed, bar, warmup=True)
                self.warmup_steps = run.warmup
                self._advance(run, self.num_samples, bar, warmup=False)
            self.kernel.cleanup()

    def extend(self, num_samples: int, discard: bool = False) -> None:
        """Continue every chain for `num_samples` more draws. With `discard`, earlier ones become warm-up."""
        run = self.finished
        self._require_memory(0, positive_count(num_samples, "num_samples"))
        if discard:
            self.warmup_steps = run.warmup = run.length
        with self._isolated(), self._bar(num_samples) as bar:
            self._advance(run, num_samples, bar, warmup=False)
        self.num_samples = run.length - run.warmup

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        keep = self.disable_validation is None
        with (
            pyro.poutine.block(),
            ordinary_torch(default_device=True),
            nullcontext() if keep else pyro.validation_enabled(not self.disable_validation),
        ):
            yield

    def _bar(self, total: int | None) -> Any:
        return progress_bar(total, "Warmup", "draws", not self.disable_progbar)

    def _known(self, names: Collection[str], argument: str) -> list[str]:
        sites = list(self._kernel.sites)
        if unknown := [name for name in names if name not in sites]:
            raise ValueError(f"{argument} names {unknown[0]!r}, but the sampled sites are {sites}.")
        return [name for name in sites if name in names]

    @ordinary_torch()
    def _start_rows(self) -> Tensor | None:
        if self.start_data is None:
            return None
        target, model = self._kernel.target, self._kernel.model
        if target is None:
            raise ValueError("start_data needs a model that is one RBM. Pass initial_params instead.")
        layer = next(target.machine.members()).visible
        rows_of = model.rows if isinstance(model, RBM) else partial(Rows, layer=layer)
        rows = rows_of(self.start_data, allow=SOFT, name="start_data").pick(_DATA_STARTS)
        return rows.where(layer.contains(rows), rows.round())  # grey levels are not states

    def _starts(self) -> tuple[dict[str, Tensor], Tensor]:
        kernel = self._kernel
        if not self.initial_params:
            return shared_starts(kernel, self.num_chains, self._start_rows())
        starts = {}
        for name in self._known(self.initial_params, "initial_params"):
            given, shape = self.initial_params[name], (self.num_chains, *kernel.sites[name].shape)
            values = given.detach() if isinstance(given, Tensor) else torch.tensor(given, device="cpu")
            if values.shape not in (shape, shape[1:]):
                raise ValueError(
                    f"initial_params[{name!r}] has shape {tuple(values.shape)}. With "
                    f"num_chains={self.num_chains} it must be {shape}, or {shape[1:]} to start all there."
                )
            starts[name] = values.expand(shape)
        return starts, same_starts(starts)

    def _bytes(self, names: Collection[str]) -> int:
        """The size of one draw of these sites in all chains."""
        sites = [self._kernel.sites[name] for name in names]
        return self.num_chains * sum(site.shape.numel() * site.storage.itemsize for site in sites)

    def _require_memory(self, warmup: int, draws: int, starting: bool = False) -> None:
        kernel, target = self._kernel, self._kernel.target
        size = self._bytes(self._keep) * (draws + warmup * self.save_warmup)
        size += self.num_chains * (draws + warmup) * (_SERIES_BYTES + 4 * len(self.series))
        if starting:
            units = target.units if target else sum(site.shape.numel() for site in kernel.sites.values())
            size += self.num_chains * units * WORKING_BYTES
        require_memory(
            size,
            target.machine.weight.device if target else torch.device("cpu"),
            f"{self.num_chains:,} chains of {warmup + draws:,} draws",
            "Keep fewer sites with save_params (diagnose works with none), pass save_warmup=False, "
            "thin with the kernel's sweeps=, or use fewer chains or draws.",
        )

    def _warm_up_until_converged(self, run: MCMCResult, bar: Any) -> None:
        def advance(steps: int) -> Tensor:
            self._require_memory(steps, self.num_samples)
            self._advance(run, steps, bar, warmup=True)
            return stacked(run.series(run.length - steps))

        self.warmed_up = until_converged(advance, run.superchains, self.max_warmup_steps) is not None
        if not self.warmed_up:
            warnings.warn(
                f"The chains had not passed the burn-in test when the budget of {self.max_warmup_steps:,} "
                "warm-up steps ended, so their draws cannot be trusted. See diagnose(mcmc); then use "
                "ParallelTempering, raise max_warmup_steps or the kernel's sweeps, or call mcmc.extend.",
                RuntimeWarning,
                stacklevel=3,
            )

    def _advance(self, run: MCMCResult, steps: int, bar: Any, warmup: bool) -> None:
        sites, general = run.sites, self._kernel.target is None
        keep = self._keep if self.save_warmup or not warmup else []
        stride = 1 if self.hook_fn else stretch_length(self._kernel, self.num_chains)
        if self.series or general:
            stride = max(min(stride, _PASSING // self._bytes(sites)), 1)
        stage = "Warmup" if warmup else "Sample"
        bar.set_description(stage, refresh=False)
        for made in range(0, steps, stride):
            count = min(stride, steps - made)
            draws = self._sampler.advance(count, sites if self.series or general else keep, warmup)
            series = draws.series | site_series(draws.sites) if general else draws.series
            if self.series:
                series = merged(series, evaluated(self.series, draws.sites, sites))
            index = run.length - (0 if warmup else run.warmup)
            run.add(count, Draws({name: draws.sites[name] for name in keep}, series, draws.stats), warmup)
            if self.hook_fn:
                self.hook_fn(self.kernel, self._in_own_dtypes(self._sampler.state()), stage, index)
            bar.update(count)

    def _in_own_dtypes(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: values[name].to(site.dtype, copy=True) for name, site in self._kernel.sites.items()}

    # Results

    @property
    def finished(self) -> MCMCResult:
        if self._run is None or self._run.length == self._run.warmup:
            raise RuntimeError("There are no draws yet. Call mcmc.run() first.")
        return self._run

    def get_samples(self, num_samples: int | None = None, group_by_chain: bool = False) -> dict[str, Tensor]:
        """The draws of each kept site, with shape (chain × draw, ...) or, by chain, (chain, draw, ...).

        With `num_samples`, that many are chosen at random with replacement, as in Pyro.
        """
        run = self.finished
        if num_samples is not None:
            return run.chosen(positive_count(num_samples, "num_samples"), group_by_chain)
        samples = {name: run.joined("sites", name, run.warmup) for name in self._keep}
        return samples if group_by_chain else {name: x.flatten(0, 1) for name, x in samples.items()}

    def get_starts(self) -> dict[str, Tensor]:
        """Where the chains began: each site with shape (chain, ...)."""
        return self._in_own_dtypes({name: self._began[name] for name in self.finished.sites})

    def get_warmup(self) -> dict[str, Tensor]:
        """The warm-up draws of each kept site, with shape (chain, draw, ...)."""
        run = self.finished
        kept = [name for name in self._keep if run.first("sites", name) == 0 < run.warmup]
        return {name: run.joined("sites", name, 0, run.warmup) for name in kept}

    def get_series(self, warmup: bool = False) -> dict[str, Tensor]:
        """The recorded series, each of shape (chain, draw). With `warmup`, they begin at the first step."""
        return self.finished.series(0 if warmup else self.finished.warmup)

    @ordinary_torch()
    def diagnostics(self) -> dict[str, Any]:
        """`n_eff` and `r_hat` of each kept site, NaN only for units that never change."""
        run = self.finished
        found: dict[str, Any] = {name: statistics(run, "sites", name) for name in self._keep}
        diverging = torch.zeros(self.num_chains, 0)
        if "diverging" in run.names("stats"):
            diverging = run.joined("stats", "diverging", run.warmup)
        found["divergences"] = {f"chain {i}": [] for i in range(self.num_chains)}
        for chain, draw in diverging.nonzero().tolist():
            found["divergences"][f"chain {chain}"].append(draw)
        return found

    @ordinary_torch()
    def summary(self, prob: float = 0.9) -> None:
        """Print Pyro's table for the series and the kept sites, with `prob` of the mass in each interval."""
        print_summary(self.finished, prob)
