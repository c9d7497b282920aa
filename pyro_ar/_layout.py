"""A row's variables and their order, and where each sits among a network's inputs and outputs."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints

from . import _checks as checks
from ._variables import Binary, Noise, Nominal, Real, Variable

Order: TypeAlias = "Sequence[int] | Tensor | np.ndarray | Layout | None"


class Layout:
    """Applies the methods of the variable types to whole rows, one call for each distinct type.

    Index tables are NumPy arrays, which belong to no device, autograd mode or transform.
    """

    def __init__(
        self, variables: Sequence[Variable], order: Sequence[int], names: Sequence[str] = ()
    ) -> None:
        self.variables, self.names = tuple(variables), tuple(names)
        self.order = np.array(order, dtype=np.int64)  # the column at each position
        self.rank = np.argsort(self.order)  # the position of each column
        self.input_start = np.cumsum([0] + [v.inputs for v in variables], dtype=np.int64)
        self.output_start = np.cumsum([0] + [v.outputs for v in variables], dtype=np.int64)
        self.inputs, self.outputs = int(self.input_start[-1]), int(self.output_start[-1])
        self.states = np.array([v.states or 0 for v in variables])  # 0 unless finite
        self.first = np.array([v.first for v in variables])
        self.scaled = np.array([v.scaled for v in variables])
        self.one_hot = np.array([isinstance(v, Nominal) for v in variables])
        columns: dict[Variable, list[int]] = {}
        for column, variable in enumerate(variables):
            columns.setdefault(variable, []).append(column)
        self.groups = {variable: np.array(group) for variable, group in columns.items()}
        self.any_scaled, self.any_one_hot = bool(self.scaled.any()), bool(self.one_hot.any())
        self._ungroup = np.argsort(np.concatenate(list(self.groups.values())))
        self._spans: dict[tuple[int, int], tuple[Layout, np.ndarray]] = {}

    def __len__(self) -> int:
        return len(self.variables)

    def __iter__(self) -> Iterator[Variable]:
        return iter(self.variables)

    @staticmethod
    def of(variables: Any, order: Order) -> "Layout":
        """Check a user's ``variables`` (types, or a number of Binary columns) and ``order``.

        A module passes its own layout as the order, which spares it these checks on every call.
        """
        if isinstance(order, Layout):
            return order
        if not isinstance(variables, Sequence):
            variables = [Binary()] * checks.whole(
                "variables, unless a list of types,", variables, 1
            )
        check_types(dict(enumerate(variables)))
        return _cached(tuple(variables), _permutation(order, len(variables)))

    @property
    def joint_states(self) -> float:
        """The number of distinct rows, infinite unless every variable is finite."""
        return math.prod(self.states.tolist()) or math.inf

    @property
    def support(self) -> constraints.Constraint:
        all_real = all(isinstance(variable, Real) for variable in self.groups)
        return constraints.real_vector if all_real else RowSupport(self)

    def input_index(self, columns: np.ndarray) -> np.ndarray:
        """The inputs of these columns, side by side."""
        return _ranges(self.input_start, columns)

    def output_index(self, columns: np.ndarray) -> np.ndarray:
        """The outputs of these columns, side by side."""
        return _ranges(self.output_start, columns)

    def span(self, start: int, stop: int) -> tuple["Layout", np.ndarray]:
        """The layout of positions ``start`` to ``stop`` alone, and the index of their outputs."""
        if (start, stop) not in self._spans:
            columns = self.order[start:stop]
            part = Layout([self.variables[c] for c in columns], range(len(columns)))
            self._spans[start, stop] = part, self.output_index(columns)
        return self._spans[start, stop]

    def precedes(self, device: torch.device) -> Tensor:
        """The mask (O, I) of the inputs that come before each output."""
        return torch.as_tensor(self._precedes, device=device)

    @functools.cached_property
    def _precedes(self) -> np.ndarray:
        outputs = self.rank.repeat(np.diff(self.output_start))
        return self.rank.repeat(np.diff(self.input_start)) < outputs[:, None]

    def unravel(self, index: Tensor, radix: Tensor) -> Tensor:
        """Row number ``index`` (...) among those whose cells take ``radix`` (..., D) values."""
        stride = radix.flip(-1).cumprod(-1).flip(-1) // radix
        return index.unsqueeze(-1) // stride % radix + torch.as_tensor(
            self.first, device=index.device
        )

    def column(self, key: Any) -> int:
        """The column that a user means by a node's name or by an index."""
        if isinstance(key, str):
            if key not in self.names:
                raise ValueError(f"unknown node {key!r}; the nodes are {list(self.names)}")
            return self.names.index(key)
        if not -len(self) <= checks.whole("column", key) < len(self):
            raise ValueError(f"there is no column {key} among {len(self)}")
        return int(key) % len(self)

    def label(self, column: int) -> str:
        """How an error names a column."""
        return f"node {self.names[column]!r}" if self.names else f"column {column}"

    def cast(self, name: str, x: Tensor, dtype: torch.dtype) -> Tensor:
        """``x`` (..., D) in a model's dtype, unless rounding to it would blur a column."""
        cast = x.to(dtype)
        narrows = x.element_size() + (not x.is_floating_point()) > cast.element_size()
        if not (narrows and self.any_scaled and x.numel()):
            return cast
        rows = x.detach().reshape(-1, len(self)).double()
        error = (cast.detach().reshape(rows.shape) - rows).abs().nan_to_num(0, 0).amax(0)
        spread = (rows - rows.nanmean(0)).abs().nanmean(0)
        whole = torch.as_tensor([variable.discrete for variable in self], device=x.device)
        fine = (error < 0.5).where(
            whole, ~((error > 0.01 * spread) & (spread > 1e-13 * rows.abs().nanmean(0)))
        )
        if not checks.holds(fine := fine | ~torch.as_tensor(self.scaled, device=x.device)):
            column, found = checks.first_failure(fine, rows.nanmedian(0).values)
            raise ValueError(
                f"{self.label(column)} of {name} varies around {found:.15g} more finely than "
                f"{dtype} can resolve; subtract an offset, or call module.double()"
            )
        return cast

    def check(self, name: str, x: Tensor, *, missing: bool = False) -> None:
        """Raise unless each cell of ``x`` (..., D) is in its support, or NaN if ``missing``."""
        if not checks.holds(valid := self.contains(x, missing=missing)):
            column, found = checks.first_failure(valid, x)
            hint = "; NanMasked and posterior take missing cells" if math.isnan(found) else ""
            raise ValueError(
                f"{self.label(column)} of {name} holds {found:.9g}, "
                f"expected {self.variables[column].expects()}{hint}"
            )

    def contains(self, x: Tensor, *, missing: bool = False) -> Tensor:
        """Whether each cell (..., D) is in its column's support, or is NaN if ``missing``."""
        valid = self._join([v.contains(self._cells(x, c)) for v, c in self.groups.items()])
        return valid | x.isnan() if missing else valid

    def encode(self, z: Tensor) -> Tensor:
        """Standardised rows (..., D) as network inputs (..., I)."""
        if not self.any_one_hot:
            return z
        index, values = self.sparse(z)
        return values.new_zeros(*z.shape[:-1], self.inputs).scatter(-1, index, values)

    def sparse(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """The one active input of each cell: its index, which is always in range, and its value."""
        start = torch.as_tensor(self.input_start, device=z.device)
        index = (start[:-1] + z.long()).clamp(start[:-1], start[1:] - 1)
        return index, z.masked_fill(torch.as_tensor(self.one_hot, device=z.device), 1)

    def log_prob(self, outputs: Tensor, x: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
        """Each cell's log-density (..., D), from the network's outputs (..., O)."""
        terms = []
        for variable, columns in self.groups.items():
            own = outputs if len(self.groups) == 1 else take(outputs, self.output_index(columns))
            own = own.unflatten(-1, (len(columns), variable.outputs))
            units = [self._cells(t, columns) if variable.scaled else t for t in (loc, scale)]
            terms.append(variable.log_prob(own, self._cells(x, columns), *units))
        return self._join(terms)

    def noise(self, like: Tensor) -> Noise:
        """The noise for one draw of each cell of ``like`` (..., D)."""
        noise = [v.noise(like[..., : len(columns)]) for v, columns in self.groups.items()]
        return self._join([n[0] for n in noise]), self._join([n[1] for n in noise])

    def _cells(self, x: Tensor, columns: np.ndarray) -> Tensor:
        return x if len(self.groups) == 1 else take(x, columns)

    def _join(self, parts: list[Tensor]) -> Tensor:
        return parts[0] if len(parts) == 1 else take(torch.cat(parts, -1), self._ungroup)


class RowSupport(constraints.Constraint):
    """Rows whose every cell is in the support of its own column, or is NaN if ``missing``."""

    event_dim = 1

    def __init__(self, layout: Layout, *, missing: bool = False) -> None:
        self.layout, self.missing = layout, missing
        self.is_discrete = all(variable.discrete for variable in layout.groups)

    def check(self, value: Tensor) -> Tensor:
        value = value if value.is_floating_point() else value.double()
        return self.layout.contains(value, missing=self.missing).all(-1)

    def __repr__(self) -> str:
        return f"RowSupport({', '.join(map(repr, self.layout.groups))})"


def take(x: Tensor, index: np.ndarray, dim: int = -1) -> Tensor:
    """Select along ``dim`` by a NumPy index."""
    where = torch.as_tensor(index, device=x.device)
    if dim == -1:  # several times faster than index_select on the last dimension
        return x.gather(-1, where.expand(*x.shape[:-1], -1))
    return x.index_select(dim, where)


def check_types(variables: dict[Any, Any]) -> None:
    """Require at least one variable, and every one to be a variable type."""
    if not variables:
        raise ValueError("variables is empty, expected at least one")
    for key, variable in variables.items():
        if not isinstance(variable, Variable):
            raise TypeError(
                f"variables[{key!r}] must be Binary(), Nominal(k), Real() or Integer(), "
                f"found {variable!r}"
            )


_cached = functools.lru_cache(maxsize=16)(Layout)


def _permutation(order: Order, size: int) -> tuple[int, ...]:
    if order is None:
        return tuple(range(size))
    listed = order.tolist() if isinstance(order, Tensor | np.ndarray) else order
    if not isinstance(listed, Sequence):
        raise TypeError(f"order must be a sequence or a tensor of columns, found {order!r}")
    columns = tuple(checks.whole("each entry of order", column) for column in listed)
    absent = sorted(set(range(size)) - set(columns))
    if absent or len(columns) != size:
        found = f"column {absent[0]} is absent" if absent else f"it has {len(columns)} entries"
        raise ValueError(f"order must be a permutation of 0 to {size - 1}, but {found}")
    return columns


def _ranges(starts: np.ndarray, columns: np.ndarray) -> np.ndarray:
    sizes = starts[columns + 1] - starts[columns]
    return np.arange(sizes.sum()) + (starts[columns] - sizes.cumsum() + sizes).repeat(sizes)
