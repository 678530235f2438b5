import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from mixing_models import finished, two_modes
from oracle import random_rbm
from pyro.infer import MCMC

from pyro_rbm import RBM, BlockGibbs, GaussianLayer, History, diagnose, fit, plots


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def image(figure):
    figure.canvas.draw()
    return np.asarray(figure.axes[0].images[0].get_array())


def test_the_dashboard_marks_the_burn_in_and_keeps_names_as_text():
    mcmc = finished(BlockGibbs(two_modes(1), 2), series={r"$\bad$": lambda sites: sites["v"][:, 0]})
    report = diagnose(mcmc)
    figure = plots.dashboard(mcmc, report, series={"$x^$": lambda sites: sites["h"][:, 0]})
    figure.canvas.draw()
    marks = [line.get_xdata()[0] for line in figure.axes[0].lines if line.get_label() == "burn-in"]
    assert marks == [report.burn_in]
    assert figure.get_suptitle().startswith("Converged")
    assert all(axes.has_data() for axes in figure.axes)


def test_the_dashboard_of_frozen_chains_and_of_one_stock_chain():
    stock = MCMC(BlockGibbs(two_modes(20)), 30, 5, disable_progbar=True)
    stock.run()
    for mcmc in (finished(two_modes(20), 30, 0, 4), stock):
        assert plots.dashboard(mcmc).get_suptitle().startswith("Not converged")


def test_tiles_hold_their_rows():
    rows = torch.rand(5, 6)
    np.testing.assert_array_equal(image(plots.samples(rows, (2, 3), columns=3))[3:, 4:7], rows[4].view(2, 3))
    rbm = RBM.from_weights([[1.0, 4], [0, -8], [0, 2], [0, 0]], torch.zeros(4), torch.zeros(2))
    np.testing.assert_array_equal(image(plots.filters(rbm, count=1)), [[0.5, -1], [0.25, 0]])


def test_the_film_strip_runs_from_the_first_sweep_to_the_last():
    mcmc = finished(BlockGibbs(RBM(9, 3), 5), 10, 10, 2)
    figure = plots.film_strip(mcmc, frames=3)
    last = mcmc.get_samples(group_by_chain=True)["v"][1, -1]
    np.testing.assert_array_equal(image(figure)[-3:, -3:], last.view(3, 3))
    assert [label.get_text() for label in figure.axes[0].get_xticklabels()][::2] == ["5", "100"]
    assert image(plots.film_strip(torch.rand(4, 9))).shape == (3, 15)


def test_history_has_a_panel_for_each_measure_and_a_line_for_each_layer():
    history = History({"update": [10, 20], "validation": [-9.0, -8.0], "gradient_norm": [1.0, 0.1]})
    validation, gradient = plots.history([history, history]).axes
    assert [line.get_xydata().tolist() for line in validation.lines] == [[[10, -9], [20, -8]]] * 2
    assert gradient.get_yscale() == "log"


def test_history_draws_a_default_fit_without_validation():
    history = fit(RBM(6, 2), torch.rand(200, 6) < 0.3, progress=False)
    panels = {panel.get_title(): panel for panel in plots.history(history).axes}
    assert "validation" not in panels
    assert list(panels["log likelihood"].lines[0].get_ydata()) == history["log_likelihood"]


def test_principal_components_are_the_datas():
    data = torch.randn(500, 4) * torch.tensor([0.1, 5, 0.1, 1])
    real, drawn = (
        plots.principal_components(data.numpy(), data[:50] + torch.tensor([0, 7, 0, 0])).axes[0].collections
    )
    shift = drawn.get_offsets() - real.get_offsets()[:50]
    np.testing.assert_allclose(abs(shift), np.tile([7, 0], (50, 1)), atol=0.3)


def test_tables_are_matched_by_name_and_may_hold_text_and_gaps():
    data = pd.DataFrame(
        {"kind": list("abcabc"), "mass": [1e3, 2e3, None, 1e3, 4e3, 3e3], "same": 1, "id": range(6)}
    )
    real, drawn = plots.principal_components(data, data[["same", "mass", "kind"]]).axes[0].collections
    np.testing.assert_allclose(drawn.get_offsets(), real.get_offsets(), atol=1e-5)
    assert 0.5 < real.get_offsets().std() < 2


def test_the_landscape_shows_every_state_once():
    rbm = random_rbm("mixed", 3, temperature=2.0)
    states = torch.cartesian_prod(torch.arange(2), torch.arange(3), torch.tensor([-1, 1]))
    expected = rbm.free_energy(states).detach().sort().values
    np.testing.assert_allclose(np.sort(image(plots.energy_landscape(rbm)), None), expected, atol=1e-5)
    assert all(plots.energy_landscape(RBM(GaussianLayer(n), 2)).axes[0].has_data() for n in (1, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plots.samples(torch.rand(2, 6), (2, 2)), "6 units"),
        (lambda: plots.samples(torch.rand(0, 6)), "empty"),
        (lambda: plots.samples(torch.rand(5000, 4)), "too many"),
        (lambda: plots.history(History()), "no measurements"),
        (lambda: plots.energy_landscape(RBM(784, 5)), "principal_components"),
        (lambda: plots.principal_components(torch.rand(9, 3), torch.rand(9, 4)), "same units"),
        (lambda: plots.principal_components(pd.DataFrame({"a": [1]}), pd.DataFrame({"b": [1]})), "in common"),
        (lambda: plots.film_strip(finished(RBM(4, 2), save_params=["h"])), "site="),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
