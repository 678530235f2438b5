"""Refuse a model on which Metropolis chains would give a wrong answer with no sign of trouble."""

import torch
from torch import Tensor

from ...tracing.graph import ModelGraph
from ...tracing.site import refusal
from .posterior import BlockPosterior, State, agree, finite


def check_normalised(graph: ModelGraph) -> None:
    """Raise if a latent parameter shapes a hand-written energy of data and hidden units, but no log Z.

    Its posterior would just follow the unnormalised density upwards.
    """
    factors = [site for site in graph.sites.values() if site.is_factor]
    parameters = [site for site in graph.sites.values() if site.unobserved is True and site.is_continuous]
    for factor in factors:
        tied = [site for name, site in graph.sites.items() if name in factor.parents]
        data = next((site for site in tied if site.unobserved is not True and site.layer is None), None)
        if data is None:
            continue
        for site in parameters:
            is_weight = site in tied and not data.plates.keys() <= site.plates.keys()  # shared by the rows
            is_bias = any(site.name in other.parents for other in tied)
            has_hidden_units = any(other.unobserved is True and other is not site for other in tied)
            has_log_z = any(
                site.name in other.parents and data.name not in other.parents for other in factors
            )
            if (is_weight or is_bias) and has_hidden_units and not has_log_z:
                raise refusal(
                    site.name,
                    f"is a latent parameter of the energy {factor.name!r}, whose log Z is missing from the "
                    "model. Use an RBMDistribution site, or add -log Z for each row as a factor of its own.",
                )


def check_possible(posterior: BlockPosterior, state: State) -> None:
    """Raise unless every chain is at a state that the model allows."""
    if not state.is_possible.all():
        worst = state.take(state.log_density.amin(1).argmin())
        terms, _ = posterior.density.terms(posterior.join(worst.blocks) | worst.given)
        raise refusal(
            min(terms, key=lambda name: finite(terms[name]).sum().item()),
            "has a log density that is NaN or infinite at the state of a chain, and warm-up found no way "
            "out. Check its parameters, or give initial_params that it allows. (Inside a factor, use an "
            "RBM's free_energy, not its log_prob.)",
        )


def check_independent_rows(posterior: BlockPosterior, state: State) -> None:
    """Raise unless the log density that was pieced together from accepted rows is the model's own."""
    if not agree(posterior.at(state.blocks, state.given).log_density, state.log_density):
        site = posterior.density.sites[-1]
        raise refusal(
            site.name,
            f"or a site before it couples the rows of its plates {list(site.plates)}, or changes from "
            "call to call. A plate promises independent rows: move the factor that ties them out of it.",
        )


def check_integrable(posterior: BlockPosterior, state: State, starts: list[Tensor]) -> None:
    """Raise if the density grows without end along the line on which the real units have come from `starts`."""
    real = [block for block in posterior.blocks if block.is_gaussian]
    if not real:
        return
    densities = [state.log_density]
    for reach in (1e2, 1e4, 1e6):
        lines = zip(posterior.blocks, starts, state.blocks)
        far = [start.lerp(x, reach) if block.is_gaussian else x for block, start, x in lines]
        densities.append(posterior.at(far, state.given).log_density)
    if (torch.stack(densities).diff(dim=0) > 1).all(0).any():
        raise refusal(
            real[0].site.name,
            "runs off to infinity, so the model cannot be normalised. Weaken the coupling between its "
            "Normal sites.",
        )
