"""Ensembles against the mixture written out."""

import math

import pyro
import pytest
import torch
from torch import nan
from torch.testing import assert_close

import pyro_ar as ar

from .. import reference
from ..samples import build, gradients, randomize

ROWS = reference.all_rows([ar.Binary()] * 4)


def ensemble(**options):
    network = ar.BayesianNetworkModule(dict.fromkeys("abcd", ar.Binary()), [("d", "a")], **options)
    return ar.EnsembleModule(
        [build("fvsbn", **options), build("binary", None, **options), randomize(network)]
    )


def test_log_prob_attribution_and_samples():
    module, context = ensemble(context_features=2), torch.randn(2, 2)
    d = module(context)
    probs = sum(member(context).log_prob(ROWS[:, None]).exp() for member in module.members) / 3
    assert_close(d.log_prob(ROWS[:, None]), probs.log())
    assert_close(d.log_prob_by_variable(ROWS[:, None]).sum(-1), probs.log())
    assert reference.chi_square(d.expand([10_000, 2]).sample()[:, 1], ROWS, probs[:, 1]) > 1e-3


def test_posteriors_weigh_members_by_their_evidence():
    module, evidence = ensemble(), torch.tensor([1, nan, nan, 0])
    log_evidence, weights = reference.brute_force(ROWS, module().log_prob(ROWS), evidence)
    p, marginal = ar.posterior(module(), evidence), ar.NanMasked(module()).log_prob(evidence)
    assert p.exact
    assert_close(
        [p.log_evidence, marginal, p.mean],
        [log_evidence.float(), log_evidence.float(), weights.float() @ ROWS],
    )
    assert_close(gradients(marginal, module), gradients(log_evidence, module))
    assert reference.chi_square(p.sample((5000,)), ROWS, weights) > 1e-3


def test_a_member_that_rules_a_row_out():
    never = ar.FVSBN(torch.zeros(2, 2), torch.tensor([-math.inf, 0]))
    d = ar.Ensemble([never, ar.FVSBN(torch.zeros(2, 2), torch.zeros(2))])
    assert_close(d.log_prob_by_variable(torch.ones(2)).sum().exp(), torch.tensor(1 / 8))
    assert_close(ar.posterior(d, torch.tensor([1, nan])).sample((9,))[:, 0], torch.ones(9))
    assert ar.Ensemble([never]).log_prob_by_variable(torch.ones(2)).sum() == -math.inf


def test_as_an_enumerated_pyro_site():
    module = ensemble()

    @pyro.infer.config_enumerate
    def model():
        with pyro.plate("rows", 2):
            z = pyro.sample("z", module())
            pyro.factor("tilt", z.sum(-1))

    exact = 2 * (module().log_prob(ROWS) + ROWS.sum(-1)).logsumexp(0).item()
    assert -pyro.infer.TraceEnum_ELBO(max_plate_nesting=1).loss(
        model, lambda: None
    ) == pytest.approx(exact, rel=1e-5)


def test_fit_trains_each_member_on_one_split():
    x = build("fvsbn")().sample((200,))
    module = ar.EnsembleModule([ar.FVSBNModule(4), ar.FVSBNModule(4)])
    result = ar.fit(module, x, epochs=20, batch_size=200, progress=False)
    first, second = result.members
    assert first.validation_nll == pytest.approx(second.validation_nll, abs=1e-5)
    assert result.validation_nll == pytest.approx([min(first.validation_nll)], abs=1e-5)
    assert first.train_nll[-1] < first.train_nll[0]


@pytest.mark.parametrize(
    "message, members",
    [
        ("is empty", list),
        ("member 1 has 3 columns", lambda: [ar.FVSBNModule(4), ar.FVSBNModule(3)]),
        ("column 0 is Nominal", lambda: [build("binary"), build("nominal")]),
        (
            "agree on context_features",
            lambda: [build("binary"), build("binary", context_features=1)],
        ),
        ("same module twice", lambda: [build("binary")] * 2),
    ],
)
def test_members_must_agree(message, members):
    with pytest.raises(ValueError, match=message):
        ar.EnsembleModule(members())
