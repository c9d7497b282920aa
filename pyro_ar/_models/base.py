"""What every public distribution shares: shapes, validation, scoring, sampling and enumeration."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy as np
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor, nn
from torch.distributions import constraints

from .. import _checks as checks
from .._variables import Noise, Variable
from .._variables.schema import unravel
from .._variables.support import support_of
from .._variables.variable import MAX_STATES
from .cell import CellDistribution
from .chain import Chain
from .joint import Joint
from .sites import RowSites

MAX_ENUMERATED = 2**20
MATRIX = constraints.independent(constraints.real, 2)

A = TypeVar("A", bound="Autoregressive")


class RowDistribution(TorchDistribution):
    """An immutable distribution over rows of D typed cells: the public face of some chains."""

    has_rsample = False
    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012

    def __init__(
        self, chains: Sequence[Chain], batch_shape: torch.Size, validate_args: bool | None
    ) -> None:
        self._chains = tuple(chains)
        self._schema = chains[0].schema
        super().__init__(batch_shape, torch.Size([len(self._schema)]), validate_args=False)
        self._validate_args = validating() if validate_args is None else validate_args

    @property
    def variables(self) -> tuple[Variable, ...]:
        """The type of each column."""
        return self._schema.variables

    @constraints.dependent_property(event_dim=1)
    def support(self) -> constraints.Constraint:
        return support_of(self._schema)

    @property
    def has_enumerate_support(self) -> bool:  # type: ignore[override]
        """True up to 4,096 distinct rows, so that Pyro enumerates only what it can afford."""
        return self._schema.joint_states <= MAX_STATES

    def enumerate_support(self, expand: bool = True) -> Tensor:
        """Every possible row, with shape (states, *batch_shape, D), or 1s for the batch."""
        states = self._schema.joint_states
        if states > MAX_ENUMERATED:
            found = "a column is not finite" if states == math.inf else "this model has more"
            raise ValueError(f"enumerate_support lists at most 2**20 rows, but {found}")
        like = self._joint.like
        index = torch.arange(int(states), device=like.device)
        radix = torch.as_tensor(self._schema.states, device=like.device)
        first = torch.as_tensor(self._schema.first, device=like.device)
        values = (first + unravel(index, radix)).to(like.dtype)
        values = values.reshape(-1, *[1] * len(self.batch_shape), len(radix))
        return values.expand(-1, *self.batch_shape, -1) if expand else values

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Self:
        """A copy with a larger ``batch_shape``. It shares the weights, and does not expand them."""
        new = copy.copy(self)
        new._batch_shape = checks.expanded(self.batch_shape, batch_shape)
        return new

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draw complete rows (*sample_shape, *batch_shape, D) by ancestral sampling."""
        return self._joint.sample(torch.Size(sample_shape), Noise())

    @property
    def _joint(self) -> Joint:
        return Joint(self._chains, self.batch_shape, self._validate_args)

    def _rows(self, value: Tensor, name: str = "value") -> Tensor:
        checks.ends_with(name, checks.tensor(name, value), self.event_shape)
        for watcher in self._watchers:
            watcher(value)
        return value

    @property
    def _watchers(self) -> list[Callable[[Tensor], None]]:
        return [chain.watcher for chain in self._chains if chain.watcher is not None]

    def __copy__(self) -> Self:
        new = object.__new__(type(self))
        new.__dict__.update(self.__dict__)
        return new

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy with tensors of its own. Computed ones leave their gradients' history behind."""
        for chain in self._chains:
            for tensor, _ in chain.tensors():
                if not tensor.is_leaf:
                    memo.setdefault(id(tensor), tensor.detach().clone())
        new = object.__new__(type(self))
        new.__dict__.update(copy.deepcopy(self.__getstate__(), memo))
        return new

    def __getstate__(self) -> dict[str, Any]:
        make_picklable(tensor for chain in self._chains for tensor, _ in chain.tensors())
        return self.__dict__

    def __repr__(self) -> str:
        shapes = f"batch_shape={tuple(self.batch_shape)}, event_shape={tuple(self.event_shape)}"
        return f"{type(self).__name__}({shapes})"


class Density(RowDistribution):
    """A model: a distribution that can score complete rows cell by cell."""

    _sites = RowSites

    def log_prob(self, value: Tensor) -> Tensor:
        """The exact log-density (...) of rows (..., D), in nats and in the user's units."""
        return self._joint.log_prob(self._rows(value))

    def log_prob_by_variable(self, value: Tensor) -> Tensor:
        """Each cell's share (..., D) of ``log_prob``: its log-density given the earlier cells."""
        return self._joint.log_conditionals(self._rows(value))

    def conditional(self, x: Tensor, column: int | str) -> TorchDistribution:
        """One cell's distribution given the cells before it in the order, in the user's units.

        It is a scalar Pyro distribution of batch shape (...), with ``log_prob``, ``sample``,
        ``cdf``, ``icdf``, ``mean`` and ``variance``. An ensemble's members must share their order.

        Args:
            x: Rows (..., D). The cells that the column does not depend on may be NaN.
            column: An index, or the name of a node.

        Examples:
            >>> d = ar.RNADEModule(2, context_features=3)(torch.randn(5, 3))
            >>> second = d.conditional(torch.tensor([0.5, torch.nan]), 1)
            >>> second.icdf(torch.tensor([[0.05], [0.95]])).shape  # a 90% interval for each
            torch.Size([2, 5])
        """
        joint = self._joint
        schema = self._schema
        column = schema.column(column)
        self._require_one_order("conditional", "ask one of .members, or use posterior")
        x = self._rows(x, "x").to(joint.like.dtype)
        needed = _needed(joint, column)
        if self._validate_args:
            schema.check("x", x, ignored=~needed)
        joint.refuse_nan()
        conditional = joint.conditional(x.where(needed, joint.chains[0].typical), column)
        variable = schema.variables[column]
        return CellDistribution(schema.label(column), variable, conditional, joint.shape_with(x))

    def sample_sites(
        self, obs: Mapping[str, Any] | None = None, *, names: Sequence[str] | None = None
    ) -> dict[str, Tensor]:
        """Inside a Pyro model, make one scalar sample site for each column.

        ``pyro.condition``, ``Predictive`` and ``render_model`` then work by column. NUTS, and an
        autoguide with ``TraceEnum_ELBO``, sum the finite columns out and move the real ones. An
        ensemble's members must share their order.

        Args:
            obs: The observed values (...) of some sites. NaN makes that row's cell a latent, at the
                site ``<name>_unobserved``. In a subsampled plate, give the whole column.
            names: The site of each column. The default is a network's nodes, or x0, x1, ...

        Returns:
            Each site's value (...) as a float tensor, in column order.

        Examples:
            >>> d = ar.NADEModule([ar.Nominal(3), ar.Real()], hidden=8)()
            >>> with pyro.plate("rows", 5):
            ...     row = d.sample_sites({"kind": 2}, names=["kind", "size"])
            >>> row["kind"], row["size"].shape
            (tensor(2.), torch.Size([5]))
            >>> with pyro.plate("rows", 2):
            ...     row = d.sample_sites({"x1": torch.tensor([0.5, torch.nan])})
            >>> row["x1"][0], row["x1"][1].isfinite()
            (tensor(0.5000), tensor(True))
        """
        self._require_one_order("sample_sites", "give whole rows one site, with pyro.sample")
        values = self._sites(self._joint, names).sample(obs)
        for watcher in self._watchers:
            watcher(torch.stack(torch.broadcast_tensors(*values.values()), -1))
        return values

    def _require_one_order(self, method: str, remedy: str) -> None:
        order = self._schema.order
        if any(not np.array_equal(chain.schema.order, order) for chain in self._chains):
            raise ValueError(
                f"{method} needs one order, but the members of this ensemble differ in theirs; "
                f"{remedy}"
            )


class Autoregressive(Density):
    """The distribution of one chain. Its ``arg_constraints`` name the tensors that it shows."""

    def __init__(self, chain: Chain, validate_args: bool | None) -> None:
        for name in self.arg_constraints:
            setattr(self, name, getattr(chain, name))
        super().__init__([chain], chain.batch_shape(), validate_args)

    @property
    def order(self) -> Tensor:
        """The column (D,) that is generated at each position."""
        return torch.tensor(self._schema.order, device=self._joint.like.device)

    @classmethod
    def infer_shapes(cls, **arg_shapes: Any) -> tuple[torch.Size, torch.Size]:
        """The batch and event shapes for arguments of these shapes; ``variables`` goes as (D,)."""
        shapes = {name: torch.Size(s) for name, s in arg_shapes.items() if s is not None}
        batches = [
            shapes[name][: -constraint.event_dim]
            for name, constraint in cls.arg_constraints.items()
            if name in shapes
        ]
        by_column = [
            shapes[n][-1:] for n in ("variables", "order", "bias", "loc", "scale") if shapes.get(n)
        ]
        event_shape = by_column[0] if by_column else shapes["input_weight"][-2:-1]
        return checks.broadcast("the parameters", *batches), event_shape


def from_chain(kind: type[A], chain: Chain) -> A:
    """The public distribution of a module's chain, without the checks of a user's arguments."""
    distribution = object.__new__(kind)
    Autoregressive.__init__(distribution, chain, None)
    return distribution


def joint_of(d: Any) -> Joint:
    """The inside of any model or ensemble."""
    if not isinstance(d, Density):
        hint = "; call the module to get its distribution" if isinstance(d, nn.Module) else ""
        raise TypeError(f"expected a pyro_ar distribution, found {type(d).__name__}{hint}")
    return d._joint


def watch(d: RowDistribution, watcher: Callable[[Tensor], None]) -> None:
    """Tell of the rows that a module's new distribution scores, or anything built from it."""
    d._chains[0].watcher = watcher


def validating() -> bool:
    """Whether Pyro's validation is on."""
    return TorchDistribution._validate_args


def make_picklable(tensors: Iterable[Tensor]) -> None:
    """Drop the weak reference that Pyro attaches to a parameter each time it is registered."""
    for tensor in tensors:
        tensor.__dict__.pop("unconstrained", None)


def _needed(joint: Joint, column: int) -> Tensor:
    """The cells (D,) that a column's conditional reads. All earlier ones weigh a mixture."""
    schema = joint.schema
    needed = schema.rank < schema.rank[column]
    if len(joint.chains) == 1 and (factors := joint.chains[0].factors):
        needed = np.isin(np.arange(len(schema)), factors[column].parents)
    return torch.as_tensor(needed, device=joint.like.device)
