"""A row's variables and their order, and where each sits among a network's inputs and outputs."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import _checks as checks
from .._tensors import constant, take
from .binary import Binary
from .noise import Noise, Uniforms
from .orders import Order, permutation
from .variable import Variable


class Span(NamedTuple):
    """Some consecutive positions of an order."""

    schema: "Schema"  # of those positions alone
    columns: np.ndarray
    outputs: np.ndarray  # where their outputs are among the row's


class Schema:
    """Applies the methods of the variable types to whole rows, one call for each distinct type.

    Index tables are NumPy arrays, which belong to no device, autograd mode or transform.
    """

    def __init__(
        self, variables: Sequence[Variable], order: Sequence[int], names: Sequence[str] = ()
    ) -> None:
        self.variables = tuple(variables)
        self.names = tuple(names)
        self.order = np.array(order, dtype=np.int64)  # the column at each position
        self.rank = np.argsort(self.order)  # the position of each column
        self.ordered = [self.variables[column] for column in order]  # the type at each position
        self.input_start = np.cumsum([0] + [v.inputs for v in variables], dtype=np.int64)
        self.output_start = np.cumsum([0] + [v.outputs for v in variables], dtype=np.int64)
        self.inputs = int(self.input_start[-1])
        self.outputs = int(self.output_start[-1])
        self.states = np.array([v.states or 0 for v in variables])  # 0 unless finite
        self.first = np.array([v.first for v in variables])
        self.discrete = np.array([v.discrete for v in variables])
        self.scaled = np.array([v.scaled for v in variables])
        self.one_hot = np.array([v.one_hot for v in variables])
        self.any_scaled = bool(self.scaled.any())
        self.any_one_hot = bool(self.one_hot.any())
        columns: dict[Variable, list[int]] = {}
        for column, variable in enumerate(variables):
            columns.setdefault(variable, []).append(column)
        self.groups = {variable: np.array(group) for variable, group in columns.items()}
        self._ungroup = np.argsort(np.concatenate(list(self.groups.values())))
        self._spans: dict[tuple[int, int], Span] = {}

    def __len__(self) -> int:
        return len(self.variables)

    def __iter__(self) -> Iterator[Variable]:
        return iter(self.variables)

    @staticmethod
    def of(variables: Any, order: Order = None) -> "Schema":
        """Check a user's ``variables`` (types, or a number of Binary columns) and ``order``."""
        if isinstance(variables, Sequence):
            check_types(dict(enumerate(variables)))
        else:
            checks.whole("variables, unless a list of types,", variables, 1)
            variables = [Binary()] * checks.size("columns", variables)
        return _cached(tuple(variables), permutation(order, len(variables)))

    @property
    def joint_states(self) -> float:
        """The number of distinct rows, infinite unless every variable is finite."""
        return math.prod(self.states.tolist()) or math.inf

    def column(self, key: Any) -> int:
        """The column that a user means by a node's name or by an index."""
        if isinstance(key, str):
            if key not in self.names:
                raise ValueError(f"unknown node {key!r}; the nodes are {list(self.names)}")
            return self.names.index(key)
        if isinstance(key, Tensor) and not key.dim():  # such as an entry of ``d.order``
            key = key.item()
        if not -len(self) <= checks.whole("column", key) < len(self):
            raise ValueError(f"there is no column {key} among {len(self)}")
        return int(key) % len(self)

    def label(self, column: int) -> str:
        """How an error names a column."""
        return f"node {self.names[column]!r}" if self.names else f"column {column}"

    def input_index(self, columns: np.ndarray) -> np.ndarray:
        """The inputs of these columns, side by side."""
        return _ranges(self.input_start, columns)

    def output_index(self, columns: np.ndarray) -> np.ndarray:
        """The outputs of these columns, side by side."""
        return _ranges(self.output_start, columns)

    def output_slice(self, column: int) -> slice:
        """The outputs of one column."""
        return slice(int(self.output_start[column]), int(self.output_start[column + 1]))

    def span(self, start: int, stop: int) -> Span:
        """Positions ``start`` to ``stop``."""
        if (start, stop) not in self._spans:
            columns = self.order[start:stop]
            part = Schema([self.variables[c] for c in columns], range(len(columns)))
            self._spans[start, stop] = Span(part, columns, self.output_index(columns))
        return self._spans[start, stop]

    def precedes(self, like: Tensor) -> Tensor:
        """The mask (O, I) of the inputs that come before each output, on the device of ``like``."""
        return constant(self._precedes, like)

    @functools.cached_property
    def _precedes(self) -> np.ndarray:
        outputs = self.rank.repeat(np.diff(self.output_start))
        return self.rank[self.column_of_input] < outputs[:, None]

    @functools.cached_property
    def column_of_input(self) -> np.ndarray:
        """The column (I,) that each input encodes."""
        return np.arange(len(self)).repeat(np.diff(self.input_start))

    @functools.cached_property
    def real(self) -> np.ndarray:
        """The columns whose conditional is a mixture of densities."""
        return np.flatnonzero([variable.floor for variable in self.variables])

    def check(
        self, name: str, x: Tensor, *, missing: bool = False, ignored: Tensor | None = None
    ) -> None:
        """Raise unless each cell (..., D) is in its support, ``ignored``, or NaN if ``missing``."""
        valid = self.contains(x, missing=missing)
        if ignored is not None:
            valid = valid | ignored
        if not checks.holds(valid):
            column, found = checks.first_failure(valid, x)
            hint = "; NanMasked and posterior take missing cells" if math.isnan(found) else ""
            raise ValueError(
                f"{self.label(column)} of {name} holds {found:.9g}, "
                f"expected {self.variables[column].expects()}{hint}"
            )

    def contains(self, x: Tensor, *, missing: bool = False) -> Tensor:
        """Whether each cell (..., D) is in its column's support, or is NaN if ``missing``."""
        valid = self.join([v.contains(self.cells(x, v)) for v in self.groups])
        return valid | x.isnan() if missing else valid

    def encode(self, z: Tensor) -> Tensor:
        """Standardised rows (..., D) as network inputs (..., I)."""
        if not self.any_one_hot:
            return z
        index, values = self.sparse(z)
        return values.new_zeros(*z.shape[:-1], self.inputs).scatter(-1, index, values)

    def sparse(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """The one active input of each cell: its index, which is always in range, and its value."""
        start = constant(self.input_start, z)
        index = (start[:-1] + z.long()).clamp(start[:-1], start[1:] - 1)
        return index, z.masked_fill(constant(self.one_hot, z), 1)

    def uniforms(self, like: Tensor, noise: Noise) -> Uniforms:
        """The noise for one draw of each cell of ``like``."""
        choice = noise.uniform(like)
        listed = not self.any_scaled and self.states.all()  # such cells need no second number
        return Uniforms(choice, choice if listed else noise.uniform(like))

    def deviates(self, uniforms: Uniforms) -> Tensor:
        """Each cell's noise (..., D) as its variable's rule takes it."""
        if len(self.groups) == 1:
            return self.variables[0].deviate(uniforms)
        own = {v: Uniforms(*(self.cells(part, v) for part in uniforms)) for v in self.groups}
        return self.join([variable.deviate(own[variable]) for variable in self.groups])

    def cells(self, x: Tensor, variable: Variable) -> Tensor:
        """The cells of rows (..., D) that have this type."""
        return x if len(self.groups) == 1 else take(x, self.groups[variable])

    def join(self, parts: list[Tensor]) -> Tensor:
        """Rows (..., D) from the ``cells`` of each type."""
        return parts[0] if len(parts) == 1 else take(torch.cat(parts, -1), self._ungroup)


def check_types(variables: Mapping[Any, Any]) -> None:
    """Require at least one variable, and every one to be a variable type."""
    if not variables:
        raise ValueError("variables is empty, expected at least one")
    checks.size("columns", len(variables))
    for key, variable in variables.items():
        if not isinstance(variable, Variable):
            raise TypeError(
                f"variables[{key!r}] must be Binary(), Nominal(k), Real() or Integer(), "
                f"found {variable!r}"
            )


def unravel(index: Tensor, radix: Tensor) -> Tensor:
    """The digits (..., D) of ``index`` (...) in a mixed ``radix`` (..., D), lowest last."""
    stride = radix.flip(-1).cumprod(-1).flip(-1) // radix
    return index.unsqueeze(-1) // stride % radix


_cached = functools.lru_cache(maxsize=16)(Schema)


def _ranges(starts: np.ndarray, columns: np.ndarray) -> np.ndarray:
    sizes = starts[columns + 1] - starts[columns]
    return np.arange(sizes.sum()) + (starts[columns] - sizes.cumsum() + sizes).repeat(sizes)
