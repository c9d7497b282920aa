"""Sums a model's enumerated sites out by tensor variable elimination (Obermeyer et al., 2019)."""

import math
from collections import OrderedDict
from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from pyro.distributions.util import scale_and_mask
from pyro.ops import packed
from pyro.ops.contract import contract_tensor_tree
from pyro.ops.provenance import detach_provenance
from pyro.ops.rings import LogRing
from pyro.poutine import Trace
from pyro.poutine.enum_messenger import EnumMessenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ..._pyro_internals import (
    as_packed,
    enumeration_dim,
    enumeration_symbol,
    packed_dims,
    symbols_by_dim,
)
from ..._tensors import log_sum


class SumOut(EnumMessenger):
    """Enumerates the sites that are marked for it, bar the ``guided`` ones, which get values."""

    def __init__(self, plate_nesting: int, guided: Container[str]) -> None:
        super().__init__(first_available_dim=-1 - plate_nesting)
        self.guided = guided

    def _pyro_sample(self, msg: Any) -> None:
        if msg["name"] in self.guided or msg["infer"].get("num_samples"):
            marks = msg["infer"]
            msg["infer"] = {**marks, "enumerate": None}
            super()._pyro_sample(msg)
            msg["infer"] = marks
        else:
            super()._pyro_sample(msg)

    def _pyro_post_sample(self, msg: Any) -> None:
        if isinstance(msg["value"], Tensor):  # Pyro reads its shape in a way that vmap forbids
            msg = {**msg, "value": torch.empty(msg["value"].shape, device="meta")}
        super()._pyro_post_sample(msg)


class LogFactor(NamedTuple):
    """A term of the log joint: one site's, or that of all the sites that enumeration ties."""

    sites: list[Any]
    value: Tensor  # scaled and masked, with a dimension for each plate that they all share


def is_enumerated(site: Any) -> bool:
    return enumeration_dim(site) is not None


def require_guided(model_trace: Trace, guided: Container[str]) -> None:
    """Refuse a latent site that is neither drawn by the guide nor summed out."""
    for name, site in model_trace.iter_stochastic_nodes():
        if name not in guided and not is_enumerated(site) and not site_is_subsample(site):
            raise ValueError(
                f"the model samples site {name!r}, but the guide does not. To sum a finite site "
                "out, mark it with config_enumerate. If the model's sites change between runs, "
                "write a guide that takes the same branches"
            )


def log_factors(trace: Trace, sites: Sequence[Any]) -> list[LogFactor]:
    """The terms of some of a trace's sites, whose ``log_prob`` has been computed."""
    if not any(map(is_enumerated, sites)):
        return [LogFactor([site], detach_provenance(site["log_prob"])) for site in sites]
    trace.symbolize_dims()
    summed = {enumeration_symbol(site) for site in sites if is_enumerated(site)}
    factors = []
    groups: list[tuple[set[str], list[Any]]] = []  # enumerated dimensions, and the sites over them
    for site in sites:
        if not (dims := summed & _dims(site)):
            factors.append(LogFactor([site], detach_provenance(site["log_prob"])))
            continue
        tied = [group for group in groups if group[0] & dims]
        groups = [group for group in groups if not group[0] & dims]
        members = [member for _, own in tied for member in own]
        groups.append((dims.union(*(own for own, _ in tied)), [*members, site]))
    return factors + [_contract(trace, dims, members) for dims, members in groups]


def _dims(site: Any) -> set[str]:
    """The symbols of the dimensions along which a site's ``log_prob`` runs."""
    shape = site["log_prob"].shape
    symbols = symbols_by_dim(site).items()
    return {symbol for dim, symbol in symbols if -dim <= len(shape) and shape[dim] > 1}


def _contract(trace: Trace, summed: set[str], sites: list[Any]) -> LogFactor:
    """Masks apply inside the sum, and the scale of a subsample outside it."""
    scales = [site["scale"] for site in sites]
    if any(isinstance(s, Tensor) and s.dim() for s in scales) or len(set(map(float, scales))) > 1:
        raise ValueError(
            f"sites {[site['name'] for site in sites]} are summed out together, so they need one "
            "scalar scale; subsample or scale the enumerated site along with those that read it"
        )
    tree: OrderedDict[frozenset[str], list[Tensor]] = OrderedDict()
    sizes: dict[str, int] = {}
    for site in sites:
        log_prob = detach_provenance(site["unscaled_log_prob"])
        if not is_enumerated(site):  # whose probabilities must sum to 1 in a masked row too
            log_prob = scale_and_mask(log_prob, mask=site["mask"])
        term = packed.pack(log_prob, symbols_by_dim(site))
        frames = [frame for frame in site["cond_indep_stack"] if frame.vectorized]
        plates = {trace.plate_to_symbol[frame.name]: frame.size for frame in frames}
        tree.setdefault(frozenset(plates), []).append(term)
        sizes |= plates
    ((total,),) = contract_tensor_tree(tree, summed, ring=_LogSumExp(dim_to_size=sizes)).values()
    return LogFactor(sites, scales[0] * packed.unpack(total, trace.symbol_to_dim))


class _LogSumExp(LogRing):
    """Pyro's own sums run through exponentials that can underflow, and not under ``vmap``."""

    def sumproduct(self, terms: Iterable[Any], dims: Iterable[str]) -> Tensor:
        terms = list(terms)
        sizes = {d: n for term in terms for d, n in zip(packed_dims(term), term.shape, strict=True)}

        def cost(dim: str) -> int:
            joined = {d for term in terms if dim in packed_dims(term) for d in packed_dims(term)}
            return math.prod(sizes[d] for d in joined)

        left = sorted(set(dims) & set(sizes))
        while left:
            dim = min(left, key=cost)
            left.remove(dim)
            joint = _add([term for term in terms if dim in packed_dims(term)])
            marginal = log_sum(joint, [packed_dims(joint).index(dim)])
            marginal = as_packed(marginal, packed_dims(joint).replace(dim, ""))
            terms = [term for term in terms if dim not in packed_dims(term)] + [marginal]
        return _add(terms)


def _add(terms: list[Any]) -> Any:
    """The sum of packed tensors, whose dimensions have names. The order of the largest is kept."""
    terms = sorted(terms, key=lambda term: -term.dim())
    dims = "".join(dict.fromkeys("".join(packed_dims(term) for term in terms)))
    first, *others = packed.broadcast_all(*terms, dims=dims)
    return as_packed(sum(others, first), dims)
