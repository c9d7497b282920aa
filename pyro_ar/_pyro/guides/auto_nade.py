"""An automatic guide: one NADE over all of a model's latent sites."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.distributions import Delta
from pyro.distributions.score_parts import ScoreParts
from pyro.infer.autoguide import AutoGuide, init_to_sample
from pyro.nn import pyro_method
from torch import Tensor

from ... import _checks as checks
from ..._models.nade import NADE
from ..._pyro_internals import free_plate_dims, module_name
from ..handlers import Run
from . import store
from .as_prior import GuidePrior
from .prior import InitFunction
from .prior_traces import RUNS, trace_prior
from .row import RowDensity, RowModule
from .rows.finding import find_rows
from .rows.guide import RowGuide
from .rows.particles import RowSampler
from .rows.sites import RowSite
from .sites import SiteLayout

SUMMARY_DRAWS = 10_000  # behind a median or a quantile


class AutoNADE(AutoGuide):
    """A guide that draws all the latent sites, discrete and continuous, from one ``NADE``.

    Bernoulli, categorical and count sites become discrete columns. A continuous site becomes
    ``Real`` columns through ``biject_to``, so it can have several modes. Train it with
    ``fit_guide``, or by SVI with ``LeaveOneOutELBO``.

    Under ``fit_guide``, the latents in a long or subsampled plate of independent rows are drawn row
    by row, by importance sampling, given the others. Under plain SVI they join the one NADE, which
    rules out subsampling them.

    The first call runs the model 256 times, at once if it broadcasts. The guide starts with the
    centre and half the spread of the values in those runs, and refuses a model whose sites differ
    between them.

    Args:
        model: A Pyro model.
        hidden: The number of hidden units.
        components: The number of mixture components of each continuous or count column.
        init_loc_fn: One of Pyro's ``init_to_*`` strategies, which gives the values in those runs.
            The default draws from the prior. A value that never varies gets a spread of 0.1.

    Examples:
        >>> def model():
        ...     on = pyro.sample("on", pyro.distributions.Bernoulli(0.9))
        ...     pyro.sample("rate", pyro.distributions.Gamma(1 + on, 1.0))
        >>> guide = ar.AutoNADE(model)
        >>> elbo = ar.LeaveOneOutELBO(num_particles=32, vectorize_particles=True)
        >>> loss = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 0.01}), elbo).step()
        >>> guide.median()["on"], guide.quantiles([0.05, 0.95])["rate"].shape
        (tensor(1.), torch.Size([2]))
    """

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        hidden: int = 64,
        components: int = 3,
        init_loc_fn: InitFunction = init_to_sample,
    ) -> None:
        for name, function in [("model", model), ("init_loc_fn", init_loc_fn)]:
            if not callable(function):
                raise TypeError(f"{name} must be callable, found {type(function).__name__}")
        super().__init__(model)
        self.hidden = checks.whole("hidden", hidden, 1)
        self.components = checks.whole("components", components, 1)
        self.init_loc_fn = init_loc_fn
        self._layout = SiteLayout([])
        self._run: Run | None = None  # the model, with the arguments of the first call
        self._waiting: dict[str, Tensor] = {}  # a state_dict that came before that call
        self.rows: RowGuide | None = None

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Draw every latent site, given the model's arguments. Returns the values by name."""
        self._set_up(*args, **kwargs)
        plates = self._create_plates(*args, **kwargs)
        row, values = self._draw_row(plates) if self._layout.variables else (torch.empty(0), {})
        return values if self.rows is None else values | self.rows(row, plates, _Share)

    def _draw_row(self, plates: dict[str, pyro.plate]) -> tuple[Tensor, dict[str, Tensor]]:
        """Make the sites that the NADE draws. Returns its row (..., D) and their values."""
        nade = _ScoredOnce(self.row.density())
        # The row carries the score function, and the model's own sites carry its density, since
        # Trace_ELBO leaves an auxiliary site's density out of the learning signal.
        with poutine.mask(mask=False):
            row = pyro.sample(f"_{module_name(self)}_row", nade, infer={"is_auxiliary": True})
        unscored = poutine.get_mask() is False
        log_probs = torch.zeros_like(row) if unscored else nade.log_prob_by_variable(row)
        values = {}
        for site, columns in self._layout:
            cells = site.spread(row[..., columns])
            log_density = site.total(log_probs[..., columns]) - site.log_jacobian(cells)
            share = _Share(site.value(cells), log_density, event_dim=len(site.event_shape))
            with ExitStack() as stack:
                for frame in site.plates:
                    stack.enter_context(plates[frame.name])
                values[site.name] = pyro.sample(site.name, share)
        return row, values

    def median(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Each site's value at the median of each of its columns, from 10,000 draws.

        A label has no order, so it gets its likeliest value. The draws are the same on every call.
        With several modes, the medians may together be an unlikely point.
        """
        rows = self._draws(*args, **kwargs)
        row = rows.median(0).values
        for site, columns in self._layout:
            for column in (columns.start + label for label in site.labels):
                row[column] = rows[:, column].long().bincount().argmax()
        return self._layout.values(row) | self._row_summary(rows, RowSite.median)

    def quantiles(
        self, quantiles: Sequence[float] | Tensor, *args: Any, **kwargs: Any
    ) -> dict[str, Tensor]:
        """The Q ``quantiles`` of every entry of each site, (Q, *shape), from 10,000 draws."""
        levels = torch.as_tensor(quantiles, dtype=torch.float64, device="cpu")
        if levels.dim() != 1 or not ((levels >= 0) & (levels <= 1)).all():
            raise ValueError(f"quantiles must be a list of numbers from 0 to 1, found {quantiles}")

        def at_levels(draws: Tensor) -> Tensor:
            return draws.sort(0).values[(levels * (len(draws) - 1)).long()]

        rows = self._draws(*args, **kwargs)
        found = {name: at_levels(own) for name, own in self._layout.draws(rows).items()}
        return found | self._row_summary(rows, lambda _, draws: at_levels(draws))

    def as_prior(self, *args: Any, **kwargs: Any) -> Callable[[], dict[str, Tensor]]:
        """A frozen copy to call in another model, so that yesterday's posterior is today's prior.

        Calling it makes the same sites by the same names, with this guide's density, and returns
        their values. A site's plates become part of its event. Latents that are drawn row by row
        are left out. The model's arguments are needed only if this guide has never run.

        Examples:
            >>> def model(prior, y):
            ...     pyro.sample("y", pyro.distributions.Normal(prior()["level"], 1.0), obs=y)
            >>> def prior():
            ...     return {"level": pyro.sample("level", pyro.distributions.Normal(0.0, 100.0))}
            >>> for y in torch.tensor([10.0, 12.0]):
            ...     guide = ar.AutoNADE(model)
            ...     result = ar.fit_guide(model, guide, prior, y, steps=1, progress=False)
            ...     prior = guide.as_prior()
            >>> guide.median()["level"].round()
            tensor(11.)
        """
        self._set_up(*args, **kwargs)
        if not self._layout.variables:
            raise ValueError("as_prior needs a global latent, but all are in the plate of rows")
        density = self._density().frozen()
        return GuidePrior(self._layout, density)

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        self._run = functools.partial(self.model, *args, **kwargs)
        if self._waiting or self._rows_in_store():
            return self._restore_rows()
        found = trace_prior(self._run, self.init_loc_fn, self.components)
        self._lay_out(found.layout, found.rows, None)
        self.prototype_trace = found.trace

    def _lay_out(self, layout: SiteLayout, starts: Tensor, sampler: RowSampler | None) -> None:
        """Give some sites to a new NADE that starts at rows (N, D), and any others to a sampler."""
        self._layout = layout
        sites = [site for site, _ in layout]
        if sampler is not None:
            sites += [own.site for own in sampler.model.sites.values()]
            self.rows = RowGuide(sampler)
        self._prototype_frames = {frame.name: frame for site in sites for frame in site.plates}
        self._modules.pop("row", None)
        if layout.variables:
            self.row = RowModule(layout.variables, starts, self.hidden)
        self.prototype_trace = poutine.Trace()

    def _restore_rows(self) -> None:
        """Take on the layout of a stored guide that draws its plate row by row."""
        assert self._run is not None
        with free_plate_dims():
            model = find_rows(self._run, self.init_loc_fn, self.components, least_cells=1)
        if model is None:
            raise ValueError(
                "the stored guide has latents in a plate of independent rows, but this model has "
                "none; build the guide with the same model, or call pyro.clear_param_store()"
            )
        self._lay_out(model.layout, model.starts, RowSampler(model))
        waiting, self._waiting = self._waiting, {}
        if waiting:
            self.load_state_dict(waiting)

    def _rows_in_store(self) -> dict[str, Tensor]:
        return store.loaded(f"{module_name(self)}.rows.")

    @pyro_method
    def _set_up(self, *args: Any, **kwargs: Any) -> None:
        """Lay the guide out for the model's arguments, and for whatever has been loaded."""
        if self.prototype_trace is None:
            self._setup_prototype(*args, **kwargs)
        if self.rows is None and self._rows_in_store():
            self._restore_rows()
        if self.rows is not None:
            self.rows.synchronize(f"{module_name(self)}.rows.")
        if (start := store.loaded(f"{module_name(self)}.row.").get("start_loc")) is not None:
            self._make_room(len(start))

    @pyro_method
    def _density(self) -> RowDensity:
        return self.row.density()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if self.rows is None and f"{prefix}rows.mean" in state_dict:
            if self._run is None:
                own = [key for key in state_dict if key.startswith(prefix)]
                self._waiting = {key.removeprefix(prefix): state_dict.pop(key) for key in own}
                return
            self._restore_rows()
        if (start := state_dict.get(f"{prefix}row.start_loc_unconstrained")) is not None:
            self._make_room(len(start))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _make_room(self, columns: int) -> None:
        """A stored guide with so many columns may have them for its masked entries too."""
        if columns == len(self._layout.variables):
            return
        whole = SiteLayout([site.with_padding(None) for site, _ in self._layout])
        if columns == len(whole.variables):
            rows = self.row.own_density().draws(RUNS, seed=0)
            self.add_module(
                "row", RowModule(whole.variables, whole.rows(self._layout.draws(rows)), self.hidden)
            )
            self._layout = whole

    def _draws(self, *args: Any, **kwargs: Any) -> Tensor:
        """Rows (SUMMARY_DRAWS, D) from a fixed seed, leaving the global stream as it was."""
        self._set_up(*args, **kwargs)
        if not self._layout.variables:
            return torch.empty(SUMMARY_DRAWS, 0)
        return self._density().draws(SUMMARY_DRAWS, seed=0)

    def _row_summary(
        self, rows: Tensor, of: Callable[[RowSite, Tensor], Tensor]
    ) -> dict[str, Tensor]:
        return {} if self.rows is None else self.rows.summary(rows, of)


@contextmanager
def drawing_by_rows(guide: AutoNADE, sampler: RowSampler) -> Iterator[RowModule | None]:
    """Lay a guide out anew, and yield any NADE for the global latents to be trained.

    An error or Ctrl-C leaves the guide as it was.
    """
    before = vars(guide) | {"_modules": dict(guide._modules)}
    prefix = f"{module_name(guide)}."
    try:
        guide._run = sampler.model.model
        guide._lay_out(sampler.model.layout, sampler.model.starts, sampler)
        store.publish(prefix, {})
        yield guide.row if guide._layout.variables else None
    except BaseException:
        vars(guide).clear()
        vars(guide).update(before)
        store.publish(prefix, {})
        raise
    guide._set_up()


def layout_of(guide: AutoNADE) -> SiteLayout:
    """The sites of a guide that has run, and where they lie in its row."""
    return guide._layout


class _ScoredOnce(NADE):
    """The same NADE, which keeps its last scores, since the row and its sites both need them."""

    def __init__(self, nade: NADE) -> None:
        self.__dict__ = dict(vars(nade))
        self._last: dict[str, Tensor] = {}  # shared with the copies that plates expand

    def log_prob_by_variable(self, value: Tensor) -> Tensor:
        if self._last.get("value") is not value:
            self._last.update(value=value, terms=super().log_prob_by_variable(value))
        return self._last["terms"]

    def log_prob(self, value: Tensor) -> Tensor:
        total = self.log_prob_by_variable(value).sum(-1)
        return total.expand(checks.broadcast("the row", total.shape, self.batch_shape))


class _Share(Delta):
    """A site's value and its share of the row's density, whose gradient the row already has."""

    def score_parts(self, value: Tensor) -> ScoreParts:
        absent: Any = 0  # Pyro's mark for a part that does not apply
        return ScoreParts(self.log_prob(value), score_function=absent, entropy_term=absent)
