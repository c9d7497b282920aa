"""Every model against the equations, on both paths."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats
from torch.testing import assert_close

import pyro_ar as ar
from pyro_ar._models.base import joint_of

from .. import reference
from ..samples import DISCRETE, MODULES, ORDER, ORDERLESS, build, randomize

VARIABLES = st.one_of(
    st.just(ar.Binary()),
    st.builds(ar.Nominal, st.integers(1, 5)),
    st.builds(
        ar.Real,
        components=st.integers(1, 3),
        family=st.sampled_from(["gaussian", "laplace"]),
        equal_weights=st.booleans(),
    ),
    st.builds(
        ar.Integer,
        low=st.sampled_from([None, -2]),
        high=st.sampled_from([None, 3]),
        components=st.integers(1, 3),
    ),
)
BATCHES = st.sampled_from([(), (), (1,), (3,), (2, 1), (2, 3)])


@pytest.mark.parametrize("order", [None, ORDER])
@pytest.mark.parametrize("batch", [None, (), (3,), (2, 1)])
@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 2e-4), (torch.float64, 1e-10)])
@pytest.mark.parametrize("name", [name for name in MODULES if name not in ORDERLESS])  # has its own
def test_matches_the_reference(name, path, order, batch, dtype, tolerance):
    module = build(name, order, context_features=0 if batch is None else 2).to(dtype)
    d = module(None if batch is None else torch.randn(*batch, 2))
    x = d.sample((5,))
    assert (x.shape, x.dtype, d.batch_shape) == ((5, *(batch or ()), 4), dtype, batch or ())
    terms, hidden = reference.by_variable(d, x)
    assert_close(d.log_prob_by_variable(x).double(), terms, atol=tolerance, rtol=0)
    assert_close(d.log_prob(x).double(), terms.sum(-1), atol=tolerance, rtol=0)
    if name != "fvsbn":
        assert_close(d.hidden(x).double(), hidden, atol=tolerance, rtol=0)


@given(st.data(), st.lists(VARIABLES, min_size=1, max_size=7), st.sampled_from([1, 3, 33, 70]))
def test_any_variables_order_and_batch_shapes(data, variables, H):
    torch.manual_seed(0)
    (inputs, outputs), D = np.sum([reference.widths(v) for v in variables], 0), len(variables)

    def tensor(*event):
        return 0.3 * torch.randn(*data.draw(BATCHES), *event, dtype=torch.float64)

    d = ar.NADE(
        *(tensor(inputs, H), tensor(H), tensor(outputs, H) / H, tensor(outputs)),
        variables=variables,
        order=data.draw(st.permutations(range(D))),
        activation=data.draw(st.sampled_from(["sigmoid", "relu"])),
        direct_weight=tensor(outputs, inputs) if data.draw(st.booleans()) else None,
        loc=tensor(D),
        scale=tensor(D).exp(),
    )
    x = d.sample(data.draw(BATCHES))
    assert d.support.check(x).all()
    for value in (x, x.reshape(-1, D)[0]):
        assert_close(d.log_prob_by_variable(value), reference.by_variable(d, value)[0])


@pytest.mark.parametrize("context_features", [0, 2])
@pytest.mark.slow
def test_gradcheck_in_the_parameters(name, path, context_features):
    module = build(name, context_features=context_features).double()
    context = torch.randn(3, 2) if context_features else None
    x, names = module(context).sample((2,)), dict(module.named_parameters())

    def log_prob(*parameters):
        return torch.func.functional_call(
            module, dict(zip(names, parameters, strict=True)), (context,)
        ).log_prob(x)

    assert torch.autograd.gradcheck(log_prob, tuple(names.values()), fast_mode=True)
    assert torch.autograd.gradgradcheck(log_prob, tuple(names.values()), fast_mode=True)


@pytest.mark.parametrize("name", ["rnade", "laplace", "mixed"])
def test_gradcheck_in_real_values(name, path):
    d = build(name).double()()
    x = d.sample((3,))
    x[0, 0] = d.loc[0]  # standardises to exactly 0, which the kernel otherwise skips
    real = torch.tensor([isinstance(v, ar.Real) for v in d.variables])
    free = x.clone().requires_grad_()
    assert torch.autograd.gradcheck(
        lambda v: d.log_prob(v.where(real, x)), free, check_forward_ad=True
    )
    assert torch.autograd.gradgradcheck(lambda v: d.log_prob(v.where(real, x)), free)


@pytest.mark.parametrize("name", DISCRETE)
def test_probabilities_sum_to_one(name, path):
    module = build(name, context_features=2)
    rows = reference.all_rows(module.variables)
    assert_close(module(torch.randn(3, 2)).log_prob(rows[:, None]).exp().sum(0), torch.ones(3))


@pytest.mark.parametrize("options", [{}, {"family": "laplace"}, {"equal_weights": True}])
def test_densities_integrate_to_one_in_the_users_units(path, options):
    module = ar.RNADEModule(
        2, hidden=4, components=2, order=[1, 0], activation="sigmoid", direct=False, **options
    )
    randomize(module, 0.3).double().scale.copy_(torch.tensor([100.0, 0.1]))
    axes = [torch.linspace(-14, 14, 561).double() * scale for scale in module.scale]
    with torch.no_grad():
        density = module().log_prob(torch.cartesian_prod(*axes)).exp().reshape(561, 561)
    assert torch.trapezoid(torch.trapezoid(density, axes[1]), axes[0]) == pytest.approx(1, abs=1e-3)


def test_no_conditional_depends_on_a_later_variable(name, path):
    d = build(name)()
    x, other = d.sample((2, 50))
    other[:, [isinstance(v, ar.Real) for v in build(name).variables]] *= 1e12
    for k in range(1, 4):
        changed = x.clone()
        changed[:, ORDER[k:]] = other[:, ORDER[k:]]
        assert torch.equal(*(d.log_prob_by_variable(v)[:, ORDER[:k]] for v in (x, changed)))


@pytest.mark.parametrize("name", DISCRETE)
def test_no_conditional_depends_on_its_own_variable(name, path):
    module = build(name)
    for column, variable in enumerate(module.variables):
        x = module().sample((20,)).repeat(len(reference.values_of(variable)), 1, 1)
        x[..., column] = torch.tensor(reference.values_of(variable))[:, None]
        assert_close(module().log_prob_by_variable(x)[..., column].exp().sum(0), torch.ones(20))


def test_a_huge_value_spoils_neither_its_own_conditional_nor_earlier_gradients(path):
    module = build("laplace")
    x = module().sample((4,))
    huge = x.clone()
    huge[:, ORDER[2]] = 1e9
    assert_close(
        module().log_prob_by_variable(huge).double(),
        reference.by_variable(module(), huge)[0],
        rtol=1e-4,
        atol=1e-4,
    )
    earlier = [module().log_prob_by_variable(v)[:, ORDER[:2]].sum() for v in (x, huge)]
    assert_close(*(torch.autograd.grad(term, module.input_weight) for term in earlier))


def test_context_reaches_the_first_variable(name, path):
    d = build(name, context_features=2)(torch.randn(20, 2))
    assert d.log_prob_by_variable(d.sample()[0])[:, ORDER[0]].std() > 0.01


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete_samples_match_log_prob(name, path):
    module = build(name, context_features=2)
    d, rows = module(torch.randn(2, 2)), reference.all_rows(module.variables)
    samples, probs = d.sample((20_000,)), d.log_prob(rows[:, None]).exp()
    for k in range(2):
        assert reference.chi_square(samples[:, k], rows, probs[:, k]) > 1e-3
    # Shuffling each column keeps the marginals right and makes the dependence wrong.
    broken = samples[:, 0].gather(0, torch.rand(len(samples), 4).argsort(0))
    assert reference.chi_square(broken, rows, probs[:, 0]) < 1e-6


@pytest.mark.parametrize("options", [{}, {"family": "laplace"}, {"equal_weights": True}])
def test_real_samples_match_log_prob(path, options):
    module = randomize(
        ar.RNADEModule(
            2, hidden=4, components=2, order=[1, 0], activation="sigmoid", direct=False, **options
        ),
        0.5,
    )
    module.loc += 5
    module.scale *= 2
    d, grid = module.double()(), torch.linspace(-35, 45, 801).double()

    @torch.no_grad()
    def p_value(x, column):  # each cell's conditional CDF is uniform
        rows = (x if column == 0 else x[:1]).repeat(len(grid), 1, 1)  # column 1 depends on nothing
        rows[..., column] = grid[:, None]
        densities = d.log_prob_by_variable(rows)[..., column].exp().T
        cdfs = integrate.cumulative_trapezoid(densities, grid, initial=0)
        pairs = zip(x[:, column], np.broadcast_to(cdfs, (len(x), len(grid))), strict=True)
        return stats.kstest([np.interp(v, grid, cdf) for v, cdf in pairs], "uniform").pvalue

    x = d.sample((1000,))
    assert p_value(x, 0) > 1e-3 and p_value(x, 1) > 1e-3
    assert p_value(x.flip(-1), 1) < 1e-6


def test_the_seed_fixes_the_samples(name, path):
    d = build(name)()
    draws = [(torch.manual_seed(seed), d.sample((40,)))[1] for seed in (1, 1, 2)]
    assert torch.equal(draws[0], draws[1]) and not torch.equal(draws[0], draws[2])
    assert not d.has_rsample and not draws[0].requires_grad


@pytest.mark.parametrize("shape", [[2, 3], (2, 3), torch.Size([2, 3])])
def test_expand_shares_weights_and_leaves_the_original(name, shape):
    d = build(name, context_features=2)(torch.randn(3, 2))
    wide = d.expand(shape)
    x = wide.sample()
    assert (type(wide), wide.batch_shape, d.batch_shape, x.shape) == (
        type(d),
        (2, 3),
        (3,),
        (2, 3, 4),
    )
    assert all(getattr(wide, key) is getattr(d, key) for key in d.arg_constraints)
    assert joint_of(wide).chains[0] is joint_of(d).chains[0]
    assert torch.equal(wide.log_prob(x[0]), d.log_prob(x[0]).expand(2, 3))
    for smaller in [(), (1,), (2, 4)]:
        with pytest.raises(ValueError, match="cannot expand"):
            d.expand(smaller)


def test_empty_batches(name, path):
    module = build(name, context_features=2)
    for d, shape in [(module(torch.zeros(2)), (0,)), (module(torch.zeros(0, 2)), (3,))]:
        x = d.sample(shape)
        assert d.log_prob(x).shape == x.shape[:-1] and not x.numel()


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.long, torch.float64])
def test_other_dtypes_score_alike(dtype):
    d = build("binary")()
    x = d.sample((9,))
    assert torch.equal(d.log_prob(x.to(dtype)), d.log_prob(x))


def test_batched_fvsbn_weights(path):
    d = ar.FVSBN(torch.randn(2, 1, 4, 4), torch.randn(3, 4), order=torch.tensor(ORDER))
    x = d.sample((2,))
    assert_close(d.log_prob_by_variable(x), reference.by_variable(d, x)[0].float())


def test_fvsbn_ignores_weights_on_later_columns(path):
    weight, junk = torch.randn(4, 4).tril(-1), torch.full((4, 4), torch.nan).triu()
    d = ar.FVSBN(weight + junk, torch.zeros(4))
    x = d.sample((9,))
    assert torch.equal(d.log_prob(x), ar.FVSBN(weight, torch.zeros(4)).log_prob(x))


def test_the_order_travels_in_the_state_dict(name):
    source, target = build(name), MODULES[name]()
    target.load_state_dict(source.state_dict())
    x = source().sample((8,))
    assert target().order.tolist() == ORDER and torch.equal(
        target().log_prob(x), source().log_prob(x)
    )


def test_a_tiny_scale_and_impossible_categories_keep_gradients_finite(path):
    module = build("mixed")
    with torch.no_grad():
        module.output_bias[4:6] = -90
        module.output_bias[6] = -torch.inf
    x = module().sample((200,))
    assert (x[:, 1] != 0).all()
    module().log_prob(x + torch.tensor([1.0, 0, 0, 0])).sum().backward()
    assert all(p.grad.isfinite().all() for p in module.parameters())


def test_direct_terms_are_off_by_default_in_large_models():
    assert ar.NADEModule(2048, hidden=1).direct_weight is not None
    assert ar.NADEModule(2049, hidden=1).direct_weight is None


@pytest.mark.parametrize("low, high", [(None, None), (0, None), (None, 4), (-2, 5), (3, 3)])
def test_integers_sum_to_one_and_match_their_samples(path, low, high):
    module = randomize(
        ar.NADEModule([ar.Integer(low=low, high=high, components=3)], hidden=2)
    ).double()
    module.loc += 1.3
    module.scale *= 2.5
    rows = torch.arange(-300 if low is None else low, 300 if high is None else high + 1).double()[
        :, None
    ]
    probs = module().log_prob(rows).exp()
    assert probs.sum().item() == pytest.approx(1, abs=1e-9)
    if low != 3:
        assert reference.chi_square(module().sample((10_000,)), rows, probs) > 1e-3


def test_integers_stay_finite_far_into_their_tails():
    module = ar.NADEModule([ar.Integer()])
    log_probs = module().log_prob(torch.tensor([[-1e15], [-1e6], [1e6], [1e15]]))
    log_probs.sum().backward()
    assert log_probs.isfinite().all() and module.output_bias.grad.isfinite().all()
    assert log_probs[0] < log_probs[1] and log_probs[3] < log_probs[2]
