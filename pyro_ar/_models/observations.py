"""The observed cells of a column of sites, with their holes, in the current subsample."""

from collections.abc import Callable
from typing import Any, NamedTuple

import pyro
from pyro.poutine.runtime import get_plates
from pyro.util import ignore_jit_warnings
from torch import Tensor

from .._torch_internals import all_true


class Observation(NamedTuple):
    """A column's observed cells (...)."""

    values: Tensor  # NaN in the holes
    holes: Tensor | None = None  # None unless the column needs a latent site

    @classmethod
    def of(cls, values: Tensor, checked: Callable[[Tensor], Tensor]) -> "Observation":
        """A whole column decides the sites, so that they are the same in each of its subsamples."""
        own = _subsample(values)
        if not has_holes(values):
            return cls(checked(own))
        holes = own.isnan()
        return cls(own.masked_scatter(~holes, checked(own[~holes])), holes)


def has_holes(values: Tensor) -> bool:
    with ignore_jit_warnings():  # a trace keeps the sites of its first run in any case
        return not all_true(~values.isnan())


def subsampled_plates() -> list[Any]:
    """The frames of the plates around the caller that hold only some of their rows."""
    return [plate for plate in get_plates() if plate.vectorized and plate.size != plate.full_size]


def lies_in_plates(values: Tensor) -> bool:
    """Whether each dimension of the values is a plate's, so that every site here has it too."""
    dims = {plate.dim for plate in get_plates()}
    return all(dim in dims for dim in range(-values.dim(), 0))


def _subsample(values: Tensor) -> Tensor:
    """The rows of the current subsample, if the values are those of a whole plate."""
    for plate in subsampled_plates():
        if values.dim() >= -plate.dim and values.shape[plate.dim] == plate.full_size:
            return pyro.subsample(values, event_dim=0)
    return values
