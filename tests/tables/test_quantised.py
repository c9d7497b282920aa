"""The private types of a table's columns, against sums, integrals and SciPy."""

import dataclasses
import math

import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from pyro_ar._models.orderless.predicted import Predicted
from pyro_ar._variables import Region, Schema, Uniforms, Units
from pyro_ar._variables.averaged import Averaged
from pyro_ar._variables.pooled import Pooled
from pyro_ar._variables.quantised import infer_quantised
from pyro_ar._variables.quantised.batched import QuantisedColumns
from pyro_ar._variables.quantised.ends import opened
from pyro_ar._variables.quantised.tapered import NORMAL_DEVIATION, NORMAL_TAPER, to_logits
from pyro_ar._variables.support import support_of

rng = np.random.default_rng(0)
ZEROS = rng.random(600) < 0.6
COLUMNS = {
    "signs": rng.choice([-1.0, 1.0], 600),
    "uneven": rng.choice(rng.normal(size=30), 600),
    "ages": rng.normal(40, 9, 600).round(),
    "money": np.where(ZEROS, 0, rng.gamma(2, 3, 600).round(2)),
    "fives": 5 * rng.geometric(0.03, 600) + 1e9 + 2,
    "smooth": rng.normal(size=600),
    "spiked": np.where(ZEROS, 0, rng.gamma(2, 3, 600)),
    "heaped": 25.0
    * np.where(rng.random(600) < 0.7, rng.poisson(30, 600) * 2, rng.poisson(60, 600)),
    "clustered": (rng.choice([0, 9, 11, 30, 41], 600) + 0.3 * rng.normal(size=600)).round(2),
}
ROUNDED = ["signs", "uneven", "ages", "money", "fives", "heaped", "clustered"]


def number(x):
    return torch.tensor(x, dtype=torch.float64)


def conditional(name, rows=()):
    cells = number(COLUMNS[name])
    variable = dataclasses.replace(infer_quantised(COLUMNS[name]), least_weight=0.02)
    units = Units(cells.mean() + 0.1 * cells.std(), 0.9 * cells.std(), number([1.5, 2.0]))
    noise = torch.randn(*rows, variable.outputs, generator=torch.Generator().manual_seed(1))
    return variable.conditional(variable.start(units.standardize(cells)) + 0.5 * noise, units)


def masses_of(d, points):
    """A score is a probability over the value's width."""
    widths = dict(zip(d.variable.spikes, d.variable.widths, strict=True))
    return d.log_prob(points).exp() * number(
        [widths.get(p, d.variable.width) for p in points.tolist()]
    )


def listing(name):
    """Points and their masses: every value, or the spikes and a fine midpoint rule."""
    d = conditional(name)
    variable = d.variable
    if name in ROUNDED:
        steps = np.arange(variable.low, variable.high + variable.step / 2, variable.step or 1e9)
        points = number(variable.listed or steps.round(2))
        return points, masses_of(d, points)
    edges = torch.linspace(variable.low, variable.high, 40_001, dtype=torch.float64)
    middles = (edges[1:] + edges[:-1]) / 2
    spikes = number(variable.spikes)
    smooth = d.log_prob(middles).exp() * edges.diff() / variable.unit
    masses = torch.cat([masses_of(d, spikes), smooth])
    points, order = torch.cat([spikes, middles]).sort()
    return points, masses[order]


@pytest.mark.parametrize(
    "cells, expected",
    [
        (COLUMNS["signs"], {"listed": (-1, 1)}),
        (COLUMNS["ages"], {"step": 1, "spikes": ()}),
        (COLUMNS["money"], {"step": 0.01, "low": 0, "spikes": (0,)}),
        (COLUMNS["money"].astype("float32").astype(float), {"step": 0.01, "spikes": (0,)}),
        (COLUMNS["fives"], {"step": 5, "low": 1e9 + 7}),
        (COLUMNS["smooth"], {"step": 0, "listed": (), "spikes": ()}),
        (COLUMNS["smooth"].astype("float32").astype(float), {"step": 0}),
        (COLUMNS["smooth"] * 1e-12, {"step": 0}),
        (COLUMNS["spiked"], {"step": 0, "spikes": (0,)}),
        (np.array([0.1 + 0.2, 0.3, 0.7] * 9), {"listed": (0.3, 0.7)}),
        (COLUMNS["money"] + 977.1 + 0.2 - 977.3, {"step": 0.01, "low": 0, "spikes": (0,)}),
        (np.append(COLUMNS["smooth"] * 1e-9, 1000), {"step": 0}),
    ],
)
def test_what_type_inference_finds(cells, expected):
    assert {key: getattr(infer_quantised(cells), key) for key in expected} == expected


@pytest.mark.parametrize("name", COLUMNS)
def test_masses_moments_and_quantiles_agree_with_a_listing(name):
    d, (points, masses) = conditional(name), listing(name)
    tolerance = 1e-9 if name in ROUNDED else 5e-4
    assert float(masses.sum()) == pytest.approx(1, abs=tolerance)
    some = slice(None, None, 1 + len(points) // 50)
    assert_close(d.cdf(points[some]), masses.cumsum(0)[some], atol=tolerance, rtol=0)
    mean = masses @ points / masses.sum()
    std = float((masses @ (points - mean).square()).sqrt())
    found = d.moments()
    assert [found[0] - mean, found[1].sqrt()] == pytest.approx([0, std], abs=0.005 * std)
    levels = number([0.03, 0.5, 0.9])
    expected = points[torch.searchsorted(masses.cumsum(0), levels)]
    assert_close(d.icdf(levels), expected, rtol=0, atol=0 if name in ROUNDED else 0.02 * std)


@pytest.mark.parametrize("name", ROUNDED)
@pytest.mark.parametrize("count", [1, 40, 3000])  # which take one round, several, and bisection
def test_the_quantiles_of_a_mean_of_members_are_those_of_a_listing(name, count):
    parts = conditional(name, rows=(3,))
    d = Averaged(parts, number([0.2, 0.3, 0.5]).log())
    points = listing(name)[0]
    cdf = d.log_mass_between(points, points).exp().cumsum(0)
    levels = torch.rand(count, dtype=torch.float64)
    assert torch.equal(d.icdf(levels), points[torch.searchsorted(cdf, levels)])


@pytest.mark.parametrize("name", COLUMNS)
@pytest.mark.parametrize("levels", [(0, 1), (0.7, 0.95)])
def test_draws_follow_the_masses_within_a_range(name, levels):
    d, (points, masses) = conditional(name), listing(name)
    low, high = number(np.quantile(COLUMNS[name], levels))
    uniforms = Uniforms(*torch.rand(2, 4000, dtype=torch.float64))
    drawn = d.draw(uniforms, None if levels == (0, 1) else Region(low, high))
    assert low <= drawn.min() and drawn.max() <= high
    assert name not in ROUNDED or torch.isin(drawn, points).all()
    masses = masses * ((low <= points) & (points <= high))
    observed = torch.searchsorted(drawn.sort().values, points, right=True) / len(drawn)
    distance = (observed - masses.cumsum(0) / masses.sum()).abs().max()
    assert distance < scipy.stats.kstwo.isf(0.001, len(drawn))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", ["dust beside a spike", "p-values"])
def test_crowded_values_have_a_density_that_adds_up_to_one(kind, seed):
    rng = np.random.default_rng(seed)
    cells = np.concatenate([rng.random(400), np.zeros(200), np.full(4, 7e-16)])
    if kind == "p-values":
        cells = np.append(rng.random(400), 10 ** rng.uniform(-40, 0, 200))
    variable = infer_quantised(cells)
    outputs = number(3 * rng.normal(size=variable.outputs))
    outputs[-2 * variable.components :] = 0  # wide enough for the midpoint rule
    d = variable.conditional(outputs, Units(number(0.3), number(0.3)))
    edges = number(np.union1d(np.geomspace(1e-45, 1, 50_000), variable.knots))
    edges = edges[(variable.low <= edges) & (edges <= variable.high)]
    smooth = d.log_prob((edges[1:] + edges[:-1]) / 2).exp() @ edges.diff() / variable.unit
    assert float(smooth + masses_of(d, number(variable.spikes)).sum()) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("name", COLUMNS)
def test_the_support_holds_just_what_can_be_drawn(name):
    d = conditional(name)
    variable = d.variable
    drawn = d.draw(Uniforms(*torch.rand(2, 200, dtype=torch.float64)))
    rows = support_of(Schema.of([variable]))
    assert variable.support.check(drawn).all() and rows.check(drawn[:, None]).all()
    outside = [variable.low - 1, variable.high + 1, math.inf, math.nan]
    outside += [variable.low + 0.3 * (variable.step or 0.01)] * (name in ROUNDED)
    assert not variable.support.check(number(outside)).any()
    assert not rows.check(number(outside)[:, None]).any()


@pytest.mark.parametrize("name", ["money", "spiked"])
@pytest.mark.parametrize("factor", [1e-3, 100])
def test_the_scores_of_a_column_with_spikes_ignore_its_unit(name, factor):
    """Money in cents is whole, and must still score as it does in dollars."""
    scores = []
    for x in (number(COLUMNS[name]), number(COLUMNS[name] * factor)):
        variable = infer_quantised(x.numpy())
        units = Units(x.mean(), x.std())
        d = variable.conditional(variable.start(units.standardize(x)), units)
        scores.append(d.log_prob(torch.cat([x, 2 * x.max()[None]])))
    assert_close(*scores, atol=1e-4, rtol=0)


def test_arithmetic_dust_on_a_whole_number_costs_nothing():
    d = conditional("ages")
    assert d.log_prob(number(40 + 1e-13)) == d.log_prob(number(40)) > d.log_prob(number(40.1))


@given(st.sampled_from(["uneven", "ages", "money"]), st.floats(-9, 70), st.floats(-9, 70))
def test_any_range_has_the_mass_of_its_values(name, low, high):
    points, masses = listing(name)
    expected = masses[(low <= points) & (points <= high)].sum()
    assert_close(conditional(name).log_mass_between(number(low), number(high)).exp(), expected)


@pytest.mark.parametrize("name", COLUMNS)
def test_a_number_beyond_the_range_scores_ever_lower_and_has_no_mass(name):
    d = conditional(name)
    for end, side in ((d.variable.low, -1), (d.variable.high, 1)):
        x = end + side * number([0, 0.5, 3, 1e4, 1e300])
        assert d.log_prob(x).isfinite().all() and (d.log_prob(x).diff() < 0).all()
        assert (d.log_mass_between(x, x)[1:] == -math.inf).all()


@pytest.mark.parametrize("name", COLUMNS)
def test_batches_broadcast_and_gradients_are_finite(name):
    d = conditional(name, (3,))
    d.outputs.requires_grad_()
    x = number(COLUMNS[name][:5, None])
    terms = [d.log_prob(x), d.log_mass_between(x, number(math.inf))]
    assert {term.shape for term in terms} == {(5, 3)} and d.moments()[0].shape == (3,)
    (sum(terms).sum() + d.log_mass_between(x + 1e12, x).exp().sum()).backward()
    assert d.outputs.grad.isfinite().all()


@given(
    st.lists(st.floats(-1e15, 1e15) | st.integers(-3, 3), min_size=1, max_size=40), st.booleans()
)
def test_any_column_can_be_scored_and_drawn(cells, repeated):
    x = number(cells * (1 + 5 * repeated))
    variable = infer_quantised(x.numpy())
    units = Units(x.mean(), x.std(correction=0).clamp(min=1e-9))
    d = variable.conditional(variable.start(units.standardize(x)), units)
    drawn = d.draw(Uniforms(*torch.rand(2, 50, dtype=torch.float64)))
    assert d.log_prob(x).isfinite().all()
    assert QuantisedColumns(Schema.of([variable])).features(x[:, None], x.dtype).isfinite().all()
    assert (variable.statistics(x).locate(x).penalty == 0).all()
    assert variable.low <= drawn.min() and drawn.max() <= variable.high


def test_columns_score_together_as_they_do_alone():
    alone = [conditional(name, (9,)) for name in COLUMNS]
    x = number(np.stack([cells[:9] for cells in COLUMNS.values()], -1))
    units = Units(*map(torch.stack, zip(*(d.units for d in alone), strict=True)))
    schema = Schema.of([d.variable for d in alone])
    outputs = torch.cat([d.outputs for d in alone], -1).float()
    found = Predicted(schema, outputs, units, x[:, :0]).log_prob(x)
    expected = torch.stack([d.log_prob(own) for d, own in zip(alone, x.T, strict=True)], -1)
    assert_close(found, expected, rtol=1e-5, atol=1e-5)


def test_the_features_are_ranks_and_flags():
    variables = [infer_quantised(cells) for cells in COLUMNS.values()]
    x = np.stack(list(COLUMNS.values()), -1)
    columns = QuantisedColumns(Schema.of(variables))
    found = columns.features(number(x), torch.float64).numpy()
    for k, variable in enumerate(variables):
        flags = x[:, k, None] == np.array(variable.spikes[:16])
        rank = np.interp(x[:, k], variable.knots, variable.scores)
        gaps = np.abs(x[:, k, None] - [mean for mean, _, _ in variable.modes])
        modes = gaps == gaps.min(-1, keepdims=True, initial=np.inf)
        expected = np.column_stack([rank, np.isin(x[:, k], variable.spikes), flags, modes])
        np.testing.assert_allclose(found[:, columns.feature_columns == k], expected, atol=1e-9)


@pytest.mark.parametrize("name", COLUMNS)
def test_members_pool_into_one_mixture(name):
    parts = conditional(name, rows=(3,))
    pooled = parts.variable.mean_of_members(parts.outputs[:, 0], parts.units)
    mean = Averaged(parts, number([1 / 3] * 3).log())
    x, levels = number(COLUMNS[name][:20]), number([0.01, 0.3, 0.5, 0.99])
    assert_close(pooled.log_prob(x), mean.log_prob(x))
    assert_close(pooled.icdf(levels), mean.icdf(levels))
    assert_close(pooled.moments(), mean.moments())


@pytest.mark.parametrize("location", [-1e4, -50, 50, 1e4])
def test_a_component_far_outside_the_range_is_an_exponential_tail_within_it(location):
    variable = infer_quantised(COLUMNS["smooth"])
    outputs = torch.zeros(variable.outputs, dtype=torch.float64)
    outputs[variable.components : 2 * variable.components] = -math.inf  # the ranked ones
    outputs[variable.regressed] = location
    d = variable.conditional(outputs, Units(number(0.0), number(1.0)))
    scale = math.log(2) + 5e-4
    end, side = (variable.low, 1) if location < 0 else (variable.high, -1)
    distance = scipy.stats.truncexpon((variable.high - variable.low) / scale, scale=scale)
    assert side * (d.icdf(number(0.5)) - end) == pytest.approx(distance.median())
    assert side * (d.moments()[0] - end) == pytest.approx(distance.mean(), rel=1e-4)
    drawn = d.draw(Uniforms(*torch.rand(2, 2000, dtype=torch.float64)))
    assert scipy.stats.kstest(side * (drawn - end), distance.cdf).pvalue > 1e-3


def test_declared_bounds_widen_the_range_and_keep_the_step():
    variable = infer_quantised(COLUMNS["money"], (-0.015, math.inf))
    assert (variable.low, variable.step, variable.spikes) == (-0.01, 0.01, (0,))
    assert variable.high > 1e6


@pytest.mark.parametrize("name", ["ages", "heaped"])
@pytest.mark.parametrize("shift", [0, 3, -30])
def test_an_open_column_has_the_moments_and_quantiles_of_a_listing(name, shift):
    closed = conditional(name)
    variable = opened(closed.variable, COLUMNS[name], (-math.inf, math.inf))
    loc, scale, _ = closed.units
    d = variable.conditional(closed.outputs, Units(loc + shift * scale, scale))
    points = variable.origin + variable.step * torch.arange(-1000, 1000).double()
    masses = masses_of(d, points)
    assert float(masses.sum()) == pytest.approx(1)
    mean = masses @ points
    std = float((masses @ (points - mean).square()).sqrt())
    found = d.moments()
    assert [found[0] - mean, found[1].sqrt()] == pytest.approx([0, std], abs=0.005 * std)
    levels = number([1e-6, 0.03, 0.5, 0.9, 1 - 1e-6])
    assert torch.equal(d.icdf(levels), points[torch.searchsorted(masses.cumsum(0), levels)])


def test_a_tapered_logistic_is_nearly_normal():
    u = torch.linspace(-9, 9, 181).double()
    found = to_logits(u, number(NORMAL_TAPER)).sigmoid()
    np.testing.assert_allclose(found, scipy.stats.norm.cdf(u, scale=NORMAL_DEVIATION), atol=2e-3)


def test_modes_are_found_in_clusters_and_nowhere_else():
    variables = {name: infer_quantised(cells) for name, cells in COLUMNS.items()}
    assert [name for name, variable in variables.items() if variable.modes] == ["clustered"]
    expected = [(mean, 0.3, 0.2) for mean in (0, 9, 11, 30, 41)]
    np.testing.assert_allclose(variables["clustered"].modes, expected, atol=0.08)


def test_rare_labels_divide_one_share():
    d = Pooled(2, (1, 3)).conditional(number([0.2, 0.4, 0.4]).log(), None)
    expected = number([0.2, 0.4, 0.1, 0.3])
    assert_close(d.log_probs().exp(), expected)
    assert_close(d.log_prob(number([0, 1, 2, 3])).exp(), expected)
    levels = (torch.arange(1000, dtype=torch.float64) + 0.5) / 1000
    assert_close(d.draw(Uniforms(levels, levels)).long().bincount() / number(1000), expected)
