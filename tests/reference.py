"""Slow float64 answers, written straight from the equations with NumPy and SciPy."""

import itertools

import numpy as np
import torch
from scipy import special, stats

import pyro_ar as ar


def widths(variable):
    """A variable's numbers of inputs and outputs."""
    if isinstance(variable, ar.Binary):
        return 1, 1
    if isinstance(variable, ar.Nominal):
        return variable.categories, variable.categories
    return 1, variable.components * (2 if getattr(variable, "equal_weights", False) else 3)


def conditional(variable, outputs, x, loc, scale):
    """The log-density of one cell."""
    if isinstance(variable, ar.Binary):
        return special.log_expit(outputs[0] if x else -outputs[0])
    if isinstance(variable, ar.Nominal):
        return special.log_softmax(outputs)[int(x)]
    k = variable.components
    weights = special.softmax(outputs[:k] if len(outputs) == 3 * k else np.zeros(k))
    means, spreads = outputs[-2 * k : -k], np.logaddexp(0, outputs[-k:])
    if isinstance(variable, ar.Real):
        # gennorm with shape 1 is the Laplace, whose own logpdf underflows in the tails.
        family, shape = (stats.norm, ()) if variable.family == "gaussian" else (stats.gennorm, (1,))
        return special.logsumexp(
            family.logpdf(x, *shape, loc + scale * means, scale * (spreads + 1e-3)), b=weights
        )
    unit = np.array([1.0 if k > 1 else scale] + [scale] * (k - 1))
    edges = np.array(
        [[-np.inf if x == variable.low else x - 0.5], [np.inf if x == variable.high else x + 0.5]]
    )
    lower, upper = (edges - loc - unit * means) / (unit * spreads + 0.02)
    mass = np.where(
        lower > 0,
        special.expit(-lower) - special.expit(-upper),
        special.expit(upper) - special.expit(lower),
    )
    return np.log(weights @ mass)


def nade_row(x, variables, order, activation, W, c, V, b, U, loc, scale):
    """One row's log-conditionals (D,) and its last hidden state (H,)."""
    inputs, outputs = np.cumsum([(0, 0), *map(widths, variables)], axis=0).T
    seen, terms = np.zeros(len(W)), np.zeros(len(x))
    for i in order:
        a = c + seen @ W
        h = special.expit(a) if activation == "sigmoid" else np.maximum(a, 0)
        terms[i] = conditional(
            variables[i],
            (b + V @ h + U @ seen)[outputs[i] : outputs[i + 1]],
            x[i],
            loc[i],
            scale[i],
        )
        if isinstance(variables[i], ar.Nominal):
            seen[inputs[i] + int(x[i])] = 1
        else:
            seen[inputs[i]] = (
                x[i] if isinstance(variables[i], ar.Binary) else (x[i] - loc[i]) / scale[i]
            )
    return terms, h


def by_variable(d, x):
    """``log_prob_by_variable`` and ``hidden`` of an FVSBN, NADE or RNADE of any batch shape."""
    D = x.shape[-1]
    if isinstance(d, ar.FVSBN):
        none = torch.zeros(D, 0)
        variables, activation = [ar.Binary()] * D, "relu"
        tensors = [none, none[0], none, d.bias, d.weight, torch.zeros(D), torch.ones(D)]
    else:
        variables, activation, direct = d.variables, d.activation, d.direct_weight
        direct = (
            torch.zeros(d.output_bias.shape[-1], d.input_weight.shape[-2])
            if direct is None
            else direct
        )
        tensors = [
            d.input_weight,
            d.hidden_bias,
            d.output_weight,
            d.output_bias,
            direct,
            d.loc,
            d.scale,
        ]
    row = np.vectorize(
        lambda x, *weights: nade_row(x, variables, d.order.tolist(), activation, *weights),
        signature="(d),(i,h),(h),(o,h),(o),(o,i),(d),(d)->(d),(h)",
    )
    return [torch.tensor(a) for a in row(*(t.detach().double().numpy() for t in (x, *tensors)))]


def values_of(variable):
    if isinstance(variable, ar.Integer):
        return range(variable.low, variable.high + 1)
    return range(2 if isinstance(variable, ar.Binary) else variable.categories)


def all_rows(variables, dtype=torch.float32):
    return torch.tensor(list(itertools.product(*map(values_of, variables))), dtype=dtype)


def brute_force(rows, log_probs, evidence):
    """The log-evidence, and the posterior over ``rows``, for one row of evidence."""
    joint = log_probs.double().where(((rows == evidence) | evidence.isnan()).all(-1), -np.inf)
    return joint.logsumexp(0), joint.softmax(0)


def chi_square(samples, rows, probs):
    """The p-value that samples (N, D) come from ``probs`` over ``rows``. Rare rows are pooled."""
    observed = (samples[:, None] == rows).all(-1).sum(0).numpy()
    assert observed.sum() == len(samples)
    expected = (probs.double() / probs.double().sum() * len(samples)).detach().numpy()
    assert observed[expected == 0].sum() == 0
    rare = expected < 10
    pooled = [np.append(a[~rare], a[rare].sum()) for a in (observed, expected)]
    return stats.chisquare(*(a[pooled[1] > 0] for a in pooled)).pvalue
