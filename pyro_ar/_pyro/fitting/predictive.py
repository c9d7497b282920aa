"""The rest of a model's sites, given draws of those that a guide has."""

import functools
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.distributions import Categorical, Unit
from pyro.poutine import Trace

from ..._pyro_internals import enumeration_dim, is_deterministic
from ..batching import Tensors, map_particles, selected
from ..handlers import Given, Run, plate_nesting, sample_sites
from ..objectives.enumeration import SumOut, log_factors
from ..objectives.subsamples import FixedSubsamples, Subsample, covering


class Predictive:
    """Runs a model at draws (S, *shape) of its latent sites, over all the rows of its plates.

    Attributes:
        sites: Those of one run. Sites in a plate whose rows the model itself picks are left out.
    """

    def __init__(self, model: Run, draws: Tensors) -> None:
        self.model = model
        with FixedSubsamples() as fixed, _InBatch(selected(draws, 0), fixed):
            trace = self._trace({})
        self.nesting = plate_nesting(trace)
        self.width = max(torch.as_tensor(site["value"]).numel() for site in sample_sites(trace))
        own = {plate.name for plate in fixed.indices if plate.is_own}
        self.sites = {
            site["name"]: site
            for site in sample_sites(trace)
            if not any(frame.name in own for frame in site["cond_indep_stack"])
        }
        seen = {plate: rows for plate, rows in fixed.indices.items() if not plate.is_own}
        self.subsamples = [subsample for subsample in covering(seen) if subsample.weight > 0]

    def completed(self, draws: Tensors) -> Tensors:
        """The draws, with those of the sites that were summed out and of the deterministic ones."""
        draws = dict(draws)
        latents = [site for site in self.sites.values() if not site["is_observed"]]
        # A plate's rows are independent only once the sites outside it are known.
        for site in sorted(latents, key=lambda site: len(site["cond_indep_stack"])):
            if site["name"] not in draws:
                draws |= self._over_batches(functools.partial(self._draw, site["name"]), draws)
        names = [name for name, site in self.sites.items() if is_deterministic(site)]
        draws |= self.read("value", names, draws)
        return {name: draws[name] for name in self.sites if name in draws}

    def observed_names(self) -> list[str]:
        """The sites that hold data. A ``pyro.factor`` holds none."""
        observed = [site for site in self.sites.values() if site["is_observed"]]
        return [s["name"] for s in observed if not (is_deterministic(s) or is_factor(s))]

    @torch.no_grad()
    def read(self, field: str, names: list[str], draws: Tensors) -> Tensors:
        """The ``"value"``, ``"unscaled_log_prob"`` or ``"mask"`` (S, ...) of some sites."""

        def of_one(values: Tensors) -> Tensors:
            trace: Any = self._trace(values)
            if field == "unscaled_log_prob":
                trace.compute_log_prob(lambda name, _: name in names)
            return {name: torch.as_tensor(trace.nodes[name][field]) for name in names}

        of_all = functools.partial(map_particles, of_one, width=self.width)
        return self._over_batches(of_all, draws, events=field == "value") if names else {}

    def _over_batches(self, function: Any, draws: Tensors, events: bool = True) -> Tensors:
        whole: Tensors = {}
        for subsample in self.subsamples:
            batch = {name: subsample.part(self.sites[name], own) for name, own in draws.items()}
            with subsample.fixed(), pyro.validation_enabled(False):  # which vmap forbids
                for name, part in function(batch).items():
                    whole[name] = subsample.placed(self.sites[name], part, whole.get(name), events)
        return whole

    @torch.enable_grad()
    def _draw(self, name: str, draws: Tensors) -> Tensors:
        """A site that was summed out, from its posterior given the draws.

        Its marginal is the log joint's gradient in a term that is added to its log-probability.
        """
        prior = self.sites[name]["fn"]
        states = prior.enumerate_support(expand=False)
        count = len(next(iter(draws.values())))
        shape = (count, len(states), *prior.batch_shape)
        tilt = torch.zeros(shape, device=states.device, requires_grad=True)

        def log_joint(values: Tensors) -> Tensors:
            trace: Any = self._trace(values, summed=True)
            trace.compute_log_prob()
            site = trace.nodes[name]
            padding = [1] * (-1 - (enumeration_dim(site) or 0) - len(prior.batch_shape))
            own = values["_tilt"].reshape(len(states), *padding, *prior.batch_shape)
            site["unscaled_log_prob"] = site["unscaled_log_prob"] + own
            factors = log_factors(trace, sample_sites(trace))
            return {name: torch.stack([factor.value.sum() for factor in factors]).sum()}

        total = map_particles(log_joint, draws | {"_tilt": tilt}, self.width * len(states))[name]
        (marginal,) = torch.autograd.grad(total.sum(), tilt)
        index = Categorical(marginal.movedim(1, -1), validate_args=False).sample()
        return {name: states.reshape(len(states), *prior.event_shape)[index]}

    def _trace(self, values: Tensors, summed: bool = False) -> Trace:
        model = SumOut(self.nesting, values)(self.model) if summed else self.model
        return poutine.trace(Given(values)(model)).get_trace()


class _InBatch(Given):
    """Gives sites the rows of their values that are in the subsamples drawn so far."""

    def __init__(self, values: Tensors, fixed: FixedSubsamples) -> None:
        super().__init__(values)
        self.fixed = fixed

    def _pyro_sample(self, msg: Any) -> None:
        if msg["name"] in self.values:
            msg["value"] = Subsample(self.fixed.indices).part(msg, self.values[msg["name"]])


def is_factor(site: Any) -> bool:
    return isinstance(site["fn"], Unit)
