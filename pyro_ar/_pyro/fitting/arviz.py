"""Posterior draws as ArviZ wants them."""

from typing import Any

import torch

from ..batching import Tensors, selected
from ..objectives.subsamples import plate_dims
from .predictive import Predictive, is_factor


def data_tree(predictive: Predictive, draws: Tensors) -> Any:
    """An xarray ``DataTree`` of one chain, from draws (S, *shape) of a guide's sites."""
    try:
        from arviz_base import from_dict
    except ImportError as error:
        raise ImportError("to_arviz needs arviz-base: pip install 'pyro-ar[arviz]'") from error

    sites = predictive.sites
    posterior = predictive.completed(draws)
    first = selected(posterior, slice(1))
    names = predictive.observed_names()
    observed = selected(predictive.read("value", names, first), 0)
    names += [name for name, site in sites.items() if is_factor(site) and site["cond_indep_stack"]]
    log_likelihood = predictive.read("unscaled_log_prob", names, posterior)

    dims = {name: _dims(sites[name], value.dim() - 1) for name, value in posterior.items()}
    for name in names:
        site = sites[name]
        batch_shape = log_likelihood[name].shape[1:]
        event_shape = site["fn"].event_shape
        dims[name] = _dims(site, len(batch_shape) + len(event_shape))
        if name in observed:
            shape = torch.broadcast_shapes(observed[name].shape, batch_shape + event_shape)
            observed[name] = observed[name].expand(shape)
        if site["mask"] is None:
            continue
        # A masked cell is no datum, and leaving it out would count as a perfect prediction.
        seen = predictive.read("mask", [name], first)[name][0].expand(batch_shape)
        if not seen.all():
            log_likelihood[name] = log_likelihood[name][:, seen]
            observed |= {name: observed[name][seen]} if name in observed else {}
            dims[name] = [f"{name}_dim_{k}" for k in range(1 + len(event_shape))]

    groups = {
        "posterior": _arrays(selected(posterior, None)),
        "log_likelihood": _arrays(selected(log_likelihood, None)),
        "observed_data": _arrays(observed),
    }
    groups = {name: group for name, group in groups.items() if group}
    return from_dict(groups, dims=dims, sample_dims=["chain", "draw"], check_conventions=False)


def _dims(site: Any, rank: int) -> list[str]:
    """The name of each dimension of a site's value: its plate's, if it has one."""
    plates = {dim: frame.name for frame, dim in plate_dims(site)}
    return [plates.get(k - rank, f"{site['name']}_dim_{k}") for k in range(rank)]


def _arrays(tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    return {name: tensor.numpy(force=True) for name, tensor in tensors.items()}
