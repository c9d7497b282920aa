"""What a latent site holds in the rows whose cell is known.

A site has an entry for every row of its plate. Masking the spare ones would leave them without a
density, so that NUTS would drift and a guide would widen for ever. They get a pseudo-prior instead
(Carlin and Chib, 1995). It depends on no other site and no parameter, and nothing reads its draws,
so the posterior of everything else stays as it is, even under a mean-field guide.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import biject_to, constraints

from .._variables import Uniforms, Units, Variable
from .._variables.families import GAUSSIAN
from .cell import OnValues
from .deferred import Drawable
from .supports import Values


class Padded(NamedTuple):
    """A cell's ``conditional`` in the ``holes`` (...), and ``padding`` in the other rows."""

    conditional: Drawable
    holes: Tensor
    padding: Drawable

    @property
    def like(self) -> Tensor:
        return self.conditional.like

    def log_prob(self, x: Tensor) -> Tensor:
        return self.conditional.log_prob(x).where(self.holes, self.padding.log_prob(x))

    def draw(self, uniforms: Uniforms) -> Tensor:
        return self.conditional.draw(uniforms).where(self.holes, self.padding.draw(uniforms))


class StandardCoordinates:
    """A standard normal in a support's unconstrained coordinates, which any guide fits exactly."""

    def __init__(self, support: constraints.Constraint, like: Tensor) -> None:
        self.transform = biject_to(support)
        self.like = like

    def log_prob(self, x: Tensor) -> Tensor:
        free = self.transform.inv(x)
        return GAUSSIAN.log_density(free) - self.transform.log_abs_det_jacobian(free, x)

    def draw(self, uniforms: Uniforms) -> Tensor:
        return self.transform(GAUSSIAN.deviate(uniforms.place).to(self.like.dtype))


def pseudo_prior(
    variable: Variable, support: constraints.Constraint, units: Units, like: Tensor
) -> Drawable:
    """For labels and counts, the type's own start: uniform, or a bell around the column's loc."""
    if not variable.discrete:
        return StandardCoordinates(support, like)
    with torch.no_grad():
        fixed = Units(units.loc.mean(), units.scale.mean())
    start = variable.conditional(variable.start(like.new_zeros(0)), fixed)
    return OnValues(support, start) if isinstance(support, Values) else start
