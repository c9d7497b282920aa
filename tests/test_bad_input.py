"""Bad input gets an error that names its cause."""

import math

import numpy as np
import pytest
import torch

import pyro_ar as ar

from .samples import build

W, c, b = torch.zeros(3, 2), torch.zeros(2), torch.zeros(3)
ROWS = torch.zeros(20, 3)


def nade(**options):
    return ar.NADEModule(3, hidden=2, **options)


def fit(data=ROWS, module=None, **options):
    return ar.fit(module or nade(), data, progress=False, **options)


def diverged():
    module = ar.NADEModule(2)
    module.output_bias.data[0] = math.nan
    return module()


def mixed(*row):
    return build("mixed")().log_prob(torch.tensor(row))


VALUE_ERRORS = [
    (r"shape \(..., 3\), found \(5, 1\)", lambda: nade()().log_prob(torch.ones(5, 1))),
    (r"shape \(..., 3\)", lambda: ar.NADE(W, c, W, b, validate_args=False).log_prob(torch.ones(1))),
    (r"shape \(..., 3\), found \(\)", lambda: nade()().hidden(torch.tensor(1.0))),
    (
        "column 1 of value holds 255, expected 0 or 1",
        lambda: nade()().log_prob(torch.tensor([0, 255, 0], dtype=torch.uint8)),
    ),
    ("column 2 of value holds 0.5", lambda: nade()().log_prob(torch.tensor([0, 1, 0.5]))),
    ("column 1 of value holds 3, expected a code from 0 to 2", lambda: mixed(0.0, 3, 0, 0)),
    ("column 0 of value holds inf", lambda: mixed(math.inf, 0, 0, 0)),
    ("column 2 of value holds -inf", lambda: mixed(0, 0, -math.inf, 0)),
    ("column 3 of value holds -1, expected a whole number from 0", lambda: mixed(0.0, 0, 0, -1)),
    ("column 0 of value holds nan.*NanMasked", lambda: mixed(math.nan, 0, 0, 0)),
    ("do not broadcast", lambda: nade()().expand([2]).log_prob(torch.ones(3, 3))),
    ("permutation of 0 to 2, but column 2 is absent", lambda: nade(order=[0, 1, 1])),
    ("permutation of 0 to 2, but it has 4 entries", lambda: nade(order=[0, 1, 2, 2])),
    ("permutation", lambda: ar.FVSBN(torch.zeros(3, 3), b, order=[-1, 0, 1])),
    ("needs a context of 2", lambda: nade(context_features=2)()),
    ("context_features=0", lambda: nade()(torch.ones(2))),
    (r"context must have shape \(..., 2\)", lambda: nade(context_features=2)(torch.ones(5, 1))),
    (
        "column 1 of context holds nan",
        lambda: nade(context_features=2)(torch.tensor([0, math.nan])),
    ),
    (r"output_weight must have shape \(..., 3, 2\)", lambda: ar.NADE(W, c, W.T, b)),
    (r"output_weight must have shape \(..., 18, 2\)", lambda: ar.RNADE(W, c, W, b, components=2)),
    (r"weight must have shape \(..., 3, 3\)", lambda: ar.FVSBN(W, b)),
    ("input_weight must be a matrix", lambda: ar.NADE(b, c, W, b)),
    ("hidden_bias holds NaN", lambda: ar.NADE(W, c * math.nan, W, b)),
    ("output_bias holds NaN", lambda: diverged().sample()),
    ("output_bias holds NaN", lambda: ar.posterior(diverged(), torch.tensor([math.nan, 1]))),
    (
        "column 0 of scale holds 0",
        lambda: ar.RNADE(W, c, W.repeat(3, 1), b.repeat(3), components=1, scale=b),
    ),
    ("activation must be one of", lambda: nade(activation="tanh")),
    ("family must be one of", lambda: ar.Real(family="normal")),
    ("categories must be at least 1", lambda: ar.Nominal(0)),
    ("high must be at least 3", lambda: ar.Integer(low=3, high=2)),
    ("variables is empty", lambda: ar.NADEModule([])),
    ("too few rows", lambda: fit(ROWS[:1])),
    ("too few rows", lambda: fit(ROWS[:0], validation=None)),
    ("too few rows", lambda: fit(validation=ROWS[:0])),
    (r"data must have shape \(rows, 3\)", lambda: fit(ROWS[0])),
    (r"data must have shape \(rows, 3\), found \(20, 2\)", lambda: fit(ROWS[:, :2])),
    ("column 0 of data holds 255", lambda: fit(ROWS + 255)),
    ("column 0 of validation holds 2", lambda: fit(validation=ROWS + 2)),
    ("column 0 of data holds inf", lambda: fit(ROWS + math.inf, ar.RNADEModule(3))),
    ("every cell of data is NaN", lambda: fit(ROWS * math.nan)),
    (
        "column 0 of data varies around .*module.double",
        lambda: fit(1e9 + np.random.randn(50, 3), ar.RNADEModule(3)),
    ),
    (
        "column 0 of data varies around 16777217.*module.double",
        lambda: fit(np.full((9, 1), 2**24 + 1), ar.NADEModule([ar.Integer()])),
    ),
    ("needs a context", lambda: fit(module=nade(context_features=3))),
    ("context_features=0", lambda: fit(context=ROWS)),
    (
        r"context must have shape \(20, 3\)",
        lambda: fit(module=nade(context_features=3), context=ROWS[:5]),
    ),
    (
        r"validation must be \(rows, context\)",
        lambda: fit(module=nade(context_features=3), context=ROWS, validation=ROWS),
    ),
    ("between 0 and 1", lambda: fit(validation=1.5)),
    ("lr must be positive", lambda: fit(lr=0)),
    ("l1 must be finite and not negative", lambda: fit(l1=-1)),
    ("needs validation rows", lambda: fit(l1=[1, 2], validation=None)),
    ("epochs must be at least 1", lambda: fit(epochs=0)),
    ("all are frozen", lambda: fit(module=nade().requires_grad_(False))),
]
TYPE_ERRORS = [
    ("value must be a torch.Tensor", lambda: nade()().log_prob([0, 1, 0])),
    ("each entry of order must be an integer", lambda: nade(order=torch.tensor([0.0, 1, 2]))),
    ("order must be a sequence", lambda: nade(order={0, 1, 2})),
    (r"variables\[0\] must be Binary\(\)", lambda: ar.NADEModule([ar.Binary])),
    ("hidden must be an integer", lambda: ar.NADEModule(3, hidden=2.5)),
    ("direct must be True or False", lambda: nade(direct="no")),
    ("hidden_bias is torch.float64", lambda: ar.NADE(W, c.double(), W, b)),
    ("data must be a torch.Tensor or a NumPy array", lambda: fit([[0, 1, 0]])),
    ("data must hold real numbers", lambda: fit(np.full((9, 3), "1"))),
    ("fit needs a pyro_ar module", lambda: fit(module=nade()())),
]


@pytest.mark.parametrize("message, call", VALUE_ERRORS)
def test_value_errors(message, call):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("message, call", TYPE_ERRORS)
def test_type_errors(message, call):
    with pytest.raises(TypeError, match=message):
        call()


def test_a_refused_fit_changes_nothing():
    module, x = ar.RNADEModule(3), torch.randn(50, 3) + 9
    with pytest.raises(ValueError):
        fit(x, module, lr=-1)
    assert (module.loc == 0).all()
    fit(x, module, epochs=1)
    assert (module.loc > 8).all()


@pytest.mark.parametrize("bad", [-1, 3, 1e9, -1e30, math.inf, math.nan])
def test_without_validation_a_wild_code_stays_in_bounds(bad, path):
    module = build("mixed")
    d = module()
    d._validate_args = False
    x = d.sample((2,))
    expected = d.log_prob(x[0])
    x[1, 1] = bad
    scores = d.log_prob(x)
    scores[0].backward()
    assert scores[0].item() == pytest.approx(expected.item()) and scores[1] == -math.inf
    index, _ = d._schema.sparse(x)
    assert 1 <= index[1, 1] <= 3
