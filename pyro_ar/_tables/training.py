"""Building a table's module, and fitting it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from .._models.module import AutoregressiveModule, internals
from .._models.orderless import MAX_SEPARATE, OrderlessNADEModule
from .._models.parameters import drawing_from
from .._models.strays import without_strays
from .._networks.module import BayesianNetworkModule
from .._search.learn import search_edges
from .._training.fit import train
from .._variables import Noise
from .._variables.quantised import with_copy_sources
from .columns.keys import Keys
from .reading.frames import keyed_by_column
from .reading.layout import Layout


class Size(NamedTuple):
    """The networks that suit a table. Few rows need every row, and many rows need detail."""

    members: int
    validation: float  # the share of the rows that each member holds out
    hidden: int
    depth: int
    components: int  # of a number's mixture, on each of its two scales
    own_order: float  # the share of steps in the order of sampling; fine detail needs more


FEW_ROWS = 4000  # below which five members take no longer than one large network would
MANY_COLUMNS = 64  # above which the Gaussian does most of the work, and members are costly
SMALL = Size(members=5, validation=0.2, hidden=32, depth=1, components=2, own_order=0.25)
LARGE = Size(members=1, validation=0.1, hidden=64, depth=2, components=4, own_order=0.5)


@dataclass(frozen=True)
class Training:
    """One fit. It hands the module to ``keep`` at its end, or at Ctrl-C with the best weights."""

    layout: Layout
    x: np.ndarray  # (N, D), with NaN in the missing cells
    weights: np.ndarray | None  # (N,)
    options: Mapping[str, Any]  # of ``fit``
    hidden: int | None
    noise: Noise
    keep: Callable[[AutoregressiveModule], Any]

    def orderless(self, informative_holes: bool) -> None:
        """Fit a network for each column. Holes are filled in only if values decide them."""
        variables = self.layout.variables
        size = SMALL if len(self.x) < FEW_ROWS else LARGE
        if len(variables) > MANY_COLUMNS:
            size = size._replace(members=min(size.members, 2))
        shared = len(variables) > MAX_SEPARATE
        with drawing_from(self.noise), torch.device("cpu"):
            module = OrderlessNADEModule(
                with_copy_sources(variables, self.x, size.components),
                shared=shared,
                members=1 if shared else size.members,
                hidden=self.hidden or (None if shared else size.hidden),
                depth=size.depth,
                own_order=size.own_order,
                order=sorted(range(len(variables)), key=lambda k: variables[k].scaled),
            )
        # The layers learn in float32, while units and rows have float64's digits from the start.
        for name, buffer in module.named_buffers():
            setattr(module, name, buffer.double() if buffer.is_floating_point() else buffer)
        self._train(module, validation=size.validation, skip_holes=not informative_holes)

    def network(self, edges: Any, conditionals: Mapping[Any, str] | None) -> None:
        """Fit a Bayesian network, whose nodes are named by the columns as strings."""
        layout = self.layout
        variables = {str(column.name): column.variable for column in layout.columns}
        if len(variables) < len(layout.columns):
            raise ValueError(
                "two columns have the same name once they are written as strings; rename one"
            )
        kinds = keyed_by_column("conditionals", conditionals, layout.modelled)
        for column in layout.columns:
            if kinds.get(column.name) == "linear":  # only the type that was asked for is a line
                variables[str(column.name)] = column.type
        named = self._learned(edges) if isinstance(edges, str) else list(map(self._named, edges))
        options: dict[str, Any] = {} if self.hidden is None else {"hidden": self.hidden}
        options["conditionals"] = {str(name): kind for name, kind in kinds.items()}
        with drawing_from(self.noise), torch.device("cpu"):
            module = BayesianNetworkModule(variables, named, **options).double()
        self._train(module)

    def _train(self, module: AutoregressiveModule, **options: Any) -> None:
        try:
            train(module, self.x, self.noise, weights=self.weights, **self.options, **options)
        except KeyboardInterrupt:
            if not internals(module).is_fresh():
                self._finish(module)
            raise
        self._finish(module)

    def _finish(self, module: AutoregressiveModule) -> None:
        self.keep(without_strays(module.double(), torch.from_numpy(self.x)))

    def _named(self, edge: Any) -> Any:
        if not isinstance(edge, tuple | list):
            return edge  # for the network to refuse
        for name in set(edge) & set(self.layout.ignored):
            self.layout.position("edges", name)
        return tuple(map(str, edge))

    def _learned(self, edges: str) -> list[tuple[str, str]]:
        if edges != "learn":
            raise ValueError(f"edges must be (parent, child) pairs or 'learn', found {edges!r}")
        types = {  # a key is a label, though its type may be a number's
            str(column.name): column.variable if isinstance(column, Keys) else column.type
            for column in self.layout.columns
        }
        noise = Noise(self.noise.next_seed())
        progress = self.options["progress"]
        return search_edges(types, self.x, noise, weights=self.weights, progress=progress)
