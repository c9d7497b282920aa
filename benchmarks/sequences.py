"""The recurrent NADE on music, on simulated series whose truth is known, and on real series."""

import itertools
import math
import time
import warnings

import numpy as np
import scipy.io
import statsmodels.api as sm
import torch
from common import SPLITS, hide, main, show
from scipy import stats
from statsmodels.tsa.ar_model import ar_select_order
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother
from statsmodels.tsa.vector_ar.vecm import VECM
from torch.distributions import Normal
from torch.nn.utils.rnn import pad_sequence

import pyro_ar as ar

HORIZON = 10


def fitted(module, data, **options):
    """The CPU seconds that ``fit`` takes."""
    start = time.process_time()
    ar.fit(module, data, progress=False, **options)
    return round(time.process_time() - start, 1)


@torch.no_grad()
def loss(module, sequences):
    """Nats a step, over all the steps."""
    x = pad_sequence(sequences, batch_first=True, padding_value=math.nan)
    return -float(module(x.shape[1]).log_prob(x).sum()) / sum(map(len, sequences))


def music(data, name):
    rolls = scipy.io.loadmat(data.file(f"music/{name}.mat"))
    train, valid, test = ([torch.tensor(x).float() for x in rolls[f"{s}data"][0]] for s in SPLITS)
    for model in ("recurrent NADE", "independent notes"):
        torch.manual_seed(0)
        module = ar.SequenceModule(88)
        if model == "independent notes":  # cut every path from a note to the others of its step
            module.input_weight.requires_grad_(False).zero_()
            module.direct_weight.requires_grad_(False).zero_()
            module.initialize(train)  # which fit does only for an untouched module
        seconds = fitted(module, train, validation=valid)
        losses = {"valid": f"{loss(module, valid):.3f}", "test": f"{loss(module, test):.3f}"}
        show(name, [{"model": model, **losses, "CPU s": seconds}])


def jsb(data):
    music(data, "JSB_Chorales")


def nottingham(data):
    music(data, "Nottingham")


def piano(data):
    music(data, "Piano_midi")


def autoregression(count, steps, slope):
    """Series (count, steps, 1) that start at N(0, 1) and take N(0, 1) shocks."""
    x = torch.randn(count, steps, 1)
    for t in range(1, steps):
        x[:, t] += slope * x[:, t - 1]
    return x


def ragged(x):
    return [own[: int(torch.randint(5, len(own) + 1, ()))] for own in x]


@torch.no_grad()
def against_the_truth(module, history, future, slope):
    """The excess loss of the future, and how often a 90% interval holds its tenth step."""
    previous = torch.cat([history[:, -1:], future[:, :-1]], 1)
    truth = Normal(slope * previous, 1).log_prob(future).mean()
    ours = module(future.shape[1], history=history).log_prob_by_variable(future).mean()
    draws = module(HORIZON, history=history).sample((200,))[:, :, -1]
    low, high = np.quantile(draws, [0.05, 0.95], axis=0, method="weibull")  # unbiased coverage
    outcome = future[:, HORIZON - 1].numpy()
    covered = ((low < outcome) & (outcome < high)).mean()
    return {"excess, given a history": f"{truth - ours:.3f}", "coverage": f"{covered:.1%}"}


def panel(name, slope, missing=0.0):
    torch.manual_seed(0)
    train = [hide(x, missing) for x in ragged(autoregression(300, 50, slope))]
    test = ragged(autoregression(1000, 50, slope))
    module = ar.SequenceModule([ar.Real()])
    seconds = fitted(module, [x for x in train if not x.isnan().all()])
    shocks = torch.cat([torch.cat([x[:1], x[1:] - slope * x[:-1]]) for x in test])
    excess = loss(module, test) + float(Normal(0, 1).log_prob(shocks).mean())
    history, future = autoregression(1000, 30, slope).split(20, 1)
    row = {"excess": f"{excess:.3f}"} | against_the_truth(module, history, future, slope)
    show(name, [row | {"CPU s": seconds}])


def holes(_):
    panel("AR(1), 20% holes", 0.8, 0.2)


def simulated(_):
    panel("AR(1)", 0.8)
    panel("random walks", 1)
    torch.manual_seed(0)
    walk = autoregression(1, 5000 + 30_000, 1)[0]
    module = ar.SequenceModule([ar.Real()])
    seconds = fitted(module, [walk[:5000]])
    history, future = walk[5000:].reshape(1000, 30, 1).split(20, 1)
    show("one random walk", [against_the_truth(module, history, future, 1) | {"CPU s": seconds}])


def jumps(_):
    """Series that move by N(0, 0.001) in nine steps of ten, and by N(0, 1) in the others."""
    shares = torch.distributions.Categorical(torch.tensor([0.9, 0.1]))
    moves = torch.distributions.MixtureSameFamily(shares, Normal(0, torch.tensor([0.001, 1])))
    x = 5 * torch.randn(1300, 1, 1) + moves.sample((1300, 20, 1)).cumsum(1)
    module = ar.SequenceModule([ar.Real()])
    seconds = fitted(module, x[:300])
    ours = module(19, history=x[300:, :1]).log_prob_by_variable(x[300:, 1:]).mean()
    excess = moves.log_prob(x[300:].diff(dim=1)).mean() - ours
    show("jumps", [{"excess, given a history": f"{excess:.3f}", "CPU s": seconds}])


COUPLING = np.array([[0.8, 0.15], [-0.2, 0.7]])
SHOCKS = np.array([[1.0, 0.8], [0.8, 1.0]])


def coupled(steps):
    """Two series (steps, 2), each of which follows both, with correlated shocks."""
    x = torch.randn(steps + 100, 2).double() @ torch.tensor(np.linalg.cholesky(SHOCKS)).T
    for t in range(1, len(x)):
        x[t] += torch.tensor(COUPLING) @ x[t - 1]
    return x[100:].float()


def kalman_smoother(x):
    """The mean and the deviation (steps, 2) of each cell, under the true parameters."""
    matrices = {"transition": COUPLING, "state_cov": SHOCKS, "design": np.eye(2)}
    smoother = KalmanSmoother(2, 2, selection=np.eye(2), **matrices)
    smoother.bind(x.double().numpy())
    smoother.initialize_stationary()
    found = smoother.smooth()
    variance = found.smoothed_state_cov.diagonal().clip(min=0)
    return torch.tensor(found.smoothed_state.T), torch.tensor(variance).sqrt()


def filling(_):
    """One series of 2,000 steps with 20% holes is fitted, and its own holes are then filled."""
    torch.manual_seed(0)
    x = coupled(2000)
    holed = hide(x, 0.2)
    holes = holed.isnan()
    module = ar.SequenceModule([ar.Real()] * 2)
    fitted(module, holed)
    with warnings.catch_warnings(action="ignore"):  # of the worst hole's ess, which is shown
        p = ar.posterior(module(len(x)), holed, progress=False)
    print(f"The effective sample size of the worst hole is {p.ess:.0f}")
    mean, deviation = kalman_smoother(holed)
    answers = {
        "posterior": (p.mean, *p.sample((1000,)).quantile(torch.tensor([0.05, 0.95]), 0)),
        "Kalman smoother": (mean, mean - 1.645 * deviation, mean + 1.645 * deviation),
    }
    rows = []
    for name, (guess, low, high) in answers.items():
        error = (guess - x)[holes].square().mean().sqrt()
        covered = ((low < x) & (x < high))[holes].float().mean()
        rows.append({"method": name, "RMSE": f"{error:.3f}", "coverage": f"{covered:.1%}"})
    show(f"{int(holes.sum())} holes in two coupled series", rows)


def cost_of_holes(_):
    """The time of a fit with 20% holes, beside that of the same series without them."""
    sets = {"300 short series": ragged(autoregression(300, 50, 0.8)), "one long": [coupled(2000)]}
    for name, series in sets.items():
        row = {}
        for missing in (0, 0.2):
            holed = [hide(x, missing) for x in series]
            module = ar.SequenceModule([ar.Real()] * holed[0].shape[1])
            row[f"{missing:.0%} holes"] = fitted(module, [x for x in holed if not x.isnan().all()])
        show(f"{name}: CPU seconds", [row])


def real(_):
    """Each model is fitted to the first four fifths, and predicts each later step from the past."""
    macro = sm.datasets.macrodata.load_pandas().data
    pacific = sm.datasets.elnino.load_pandas().data.drop(columns="YEAR")
    sets = {
        "macrodata": 100 * np.log(macro[["realgdp", "realcons", "realinv"]].to_numpy()),
        "elnino": pacific.to_numpy().reshape(-1, 1),
        "sunspots": sm.datasets.sunspots.load_pandas().data[["SUNACTIVITY"]].to_numpy(),
    }
    for name, values in sets.items():
        torch.manual_seed(0)
        cut = round(0.8 * len(values))
        held_out = len(values) - cut
        x = torch.tensor(values).float()
        module = ar.SequenceModule([ar.Real()] * x.shape[1])
        seconds = fitted(module, [x[:cut]])
        ours = -module(held_out, history=x[:cut]).log_prob(x[cut:]).item() / held_out
        row = {"recurrent NADE": f"{ours:.3f}", "CPU s": seconds}
        for label, series in {"levels": values, "changes": np.diff(values, axis=0)}.items():
            lags, peer = linear_autoregression(series, held_out)
            row[f"autoregression of {label}"] = f"{peer:.3f} ({lags} lags)"
        if values.shape[1] > 1:
            rank, peer = error_correction(values, held_out)
            row["VECM, the best of any rank and lags"] = f"{peer:.3f} (rank {rank})"
        show(name, [row])


def error_correction(values, held_out):
    """The rank and the loss on the end of statsmodels' best VECM, as judged by that very loss."""
    changes = np.diff(values, axis=0)
    tried = []
    for rank, lags in itertools.product(range(1, values.shape[1]), range(1, 9)):
        model = VECM(values[:-held_out], k_ar_diff=lags, coint_rank=rank, deterministic="co")
        result = model.fit()
        long_run = values[:-1] @ result.beta @ result.alpha.T
        short_run = sm.tsa.lagmat(changes, lags) @ result.gamma.T + result.det_coef.T
        errors = (changes - long_run - short_run)[-held_out:]
        tried.append((rank, -stats.multivariate_normal(cov=result.sigma_u).logpdf(errors).mean()))
    return min(tried, key=lambda pair: pair[1])


def linear_autoregression(values, held_out):
    """The lags that AIC picks for a Gaussian vector autoregression, and its loss on the end."""
    train = values[:-held_out]
    if values.shape[1] == 1:  # statsmodels' VAR needs two columns
        result = ar_select_order(train[:, 0], 24, ic="aic").model.fit()
        weights, covariance = result.params[:, None], result.sigma2
    else:
        result = sm.tsa.VAR(train).fit(8, ic="aic")
        weights, covariance = result.params, result.sigma_u
    lags = (len(weights) - 1) // values.shape[1]
    design = sm.add_constant(sm.tsa.lagmat(values, lags), has_constant="add")
    errors = (values - design @ weights)[-held_out:]
    return lags, -stats.multivariate_normal(cov=covariance).logpdf(errors).mean()


if __name__ == "__main__":
    main(__doc__, jsb, nottingham, piano, simulated, holes, jumps, filling, cost_of_holes, real)
