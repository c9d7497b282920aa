"""The supports of Pyro sites, and the bijections through which NUTS and autoguides move them."""

import math

import torch
from torch import Tensor
from torch.distributions import biject_to, constraints, transform_to, transforms

from .._variables.quantised.grid import ROUNDING
from .._variables.support import RowSupport

CLOSE = 1e-3  # of a column's scale: how far a start strays from a value, without being that value
FARTHEST_START = 10.0  # coordinates, of which a value on a bound has no finite one


class Standardized(constraints.Constraint):
    """The reals of ``plain``, with unconstrained coordinates that suit Pyro's default steps.

    The coordinate 0 stands for ``loc``, and a step of 1 from there for about ``scale``.
    """

    def __init__(self, plain: constraints.Constraint, loc: Tensor, scale: Tensor) -> None:
        self.plain = plain
        self.loc = loc
        self.scale = scale
        self.lower_bound = getattr(plain, "lower_bound", -math.inf)
        self.upper_bound = getattr(plain, "upper_bound", math.inf)

    def check(self, value: Tensor) -> Tensor:
        return self.plain.check(value)

    def __repr__(self) -> str:
        return f"Standardized({self.plain})"


@biject_to.register(Standardized)
@transform_to.register(Standardized)
def _to_standardized(support: Standardized) -> transforms.Transform:
    """An affine map, and then the usual bijection, matched to ``scale`` by the delta method."""
    plain = biject_to(support.plain)
    loc = support.loc.detach().mean().cpu().double()
    scale = float(support.scale.detach().mean())
    if support.plain is constraints.real:
        return transforms.AffineTransform(float(loc), scale)
    if not support.lower_bound < loc < support.upper_bound:  # as in a module that is not fitted
        return plain
    centre = plain.inv(loc)
    slope = math.exp(plain.log_abs_det_jacobian(centre, loc))
    # Near a bound the coordinate is a logarithm, for which a step of 1 is already a long one.
    affine = transforms.AffineTransform(float(centre), min(scale / slope, 1.0))
    return transforms.ComposeTransform([affine, plain])


class Near(constraints.Constraint):
    """A ``support`` whose small coordinates lie close to those ``values`` (...) that are not NaN.

    It only places a start, where a density has a peak too narrow for NUTS to find.
    """

    def __init__(self, support: constraints.Constraint, values: Tensor) -> None:
        self.support = support
        self.values = values

    def check(self, value: Tensor) -> Tensor:
        return self.support.check(value)


@biject_to.register(Near)
@transform_to.register(Near)
def _to_near(near: Near) -> transforms.Transform:
    usual = biject_to(near.support)
    centre = usual.inv(near.values.detach()).clamp(-FARTHEST_START, FARTHEST_START)
    scale = torch.ones_like(centre).where(centre.isnan(), CLOSE)
    affine = transforms.AffineTransform((centre + CLOSE / 2).nan_to_num(), scale)
    return transforms.ComposeTransform([affine, usual])


class Codes(constraints.integer_interval):
    """The codes of labels that have no order."""


class Values(constraints.Constraint):
    """A few ascending numbers (K,), which need not be whole."""

    is_discrete = True

    def __init__(self, values: Tensor) -> None:
        self.values = values

    def index(self, value: Tensor) -> Tensor:
        """Where the nearest of the numbers to each ``value`` is."""
        return (value.unsqueeze(-1) - self.values).abs().argmin(-1)

    def check(self, value: Tensor) -> Tensor:
        return is_same(self.values[self.index(value)], value)


def is_same(a: Tensor, b: Tensor | float) -> Tensor:
    """Whether numbers are equal but for the rounding of float32, in which a user may give one."""
    return (a - b).abs() <= ROUNDING * a.abs()


class Counts(constraints.integer_interval):
    """Whole numbers that are too many to enumerate, at the site ``name``."""

    def __init__(self, name: str, lower_bound: float, upper_bound: float) -> None:
        super().__init__(lower_bound, upper_bound)
        self.name = name


class CountsError(ValueError):
    """Not a ``NotImplementedError``, which Pyro would replace with the advice to enumerate."""


@biject_to.register(Counts)
@transform_to.register(Counts)
def _refuse_counts(support: Counts) -> transforms.Transform:
    raise CountsError(
        f"site {support.name!r} holds whole numbers that are too many to sum out, and NUTS and "
        "Pyro's autoguides move only real ones; observe it, use AutoNADE, or model it as a Real "
        "or as an Integer with at most 4,096 values"
    )


@biject_to.register(RowSupport)
@transform_to.register(RowSupport)
def _refuse_mixed_rows(support: RowSupport) -> transforms.Transform:
    schema = support.schema
    column = next((k for k, variable in enumerate(schema) if variable.has_point_masses), 0)
    raise NotImplementedError(
        f"NUTS and Pyro's autoguides cannot move a whole row of {support}, since "
        f"{schema.label(column)} is not continuous; call sample_sites() on the distribution or "
        "the table, which lets them sum labels out and move numbers, or use AutoNADE"
    )
