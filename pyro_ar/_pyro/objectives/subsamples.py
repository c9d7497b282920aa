"""Fixing the subsamples of plates, and weighted batches that add up to all of their rows."""

import contextlib
import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from pyro import poutine
from pyro.poutine import Trace
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ..._pyro_internals import is_deterministic
from ..._variables import Noise
from ..handlers import Given, Program, sample_sites, seeded


class PlateSize(NamedTuple):
    name: str
    size: int
    subsample_size: int | None
    is_own: bool = False  # whether the model draws the rows itself, so that only a seed fixes them


class FixedSubsamples(Messenger):
    """Gives a plate the same subsample whenever it is entered: the ``given`` one, or a new one."""

    def __init__(self, given: Mapping[PlateSize, Tensor] | None = None) -> None:
        super().__init__()
        self.indices = dict(given or {})

    def _pyro_sample(self, msg: Any) -> None:
        if not site_is_subsample(msg):
            return
        plate = PlateSize(msg["name"], msg["fn"].size, msg["fn"].subsample_size)
        if msg["infer"].get("is_own"):
            self.indices[plate._replace(is_own=True)] = torch.as_tensor(msg["value"])
        elif msg["value"] is None:
            if plate not in self.indices:
                self.indices[plate] = msg["fn"].sample()
            msg["value"] = self.indices[plate]


class Subsample(NamedTuple):
    """One subsample of each plate."""

    indices: Mapping[PlateSize, Tensor]
    weight: float = 1.0
    seed: int | None = None  # for the plates whose rows the model draws itself

    @contextlib.contextmanager
    def fixed(self) -> Iterator[None]:
        """A context in which a run of the model sees this subsample."""
        randomness = contextlib.nullcontext() if self.seed is None else seeded(self.seed)
        with FixedSubsamples(self.indices), randomness:
            yield

    def part(self, site: Any, whole: Tensor) -> Tensor:
        """This subsample's rows of a site's values (..., *shape) over whole plates."""
        for dim, _, rows in self._along(site, True):
            whole = whole.index_select(dim, rows.to(whole.device))
        return whole

    def placed(self, site: Any, part: Tensor, whole: Tensor | None, events: bool = True) -> Tensor:
        """A site's values over whole plates, with this subsample's written into them.

        Without ``events`` they lack the site's event dimensions, as its log-probabilities do.
        """
        along = [own for own in self._along(site, events) if -own[0] < part.dim()]
        if not along:
            return part
        shape = list(part.shape)
        index = [torch.arange(size, device=part.device) for size in shape]
        for dim, size, rows in along:
            shape[dim] = size
            index[dim] = rows.to(part.device)
        whole = part.new_empty(shape) if whole is None else whole
        whole[torch.meshgrid(*index, indexing="ij")] = part
        return whole

    def _along(self, site: Any, events: bool) -> list[tuple[int, int, Tensor]]:
        """The dimension, the full size and the rows of each of a site's subsampled plates."""
        dims = {frame.name: dim if events else frame.dim for frame, dim in plate_dims(site)}
        return [
            (dims[plate.name], plate.size, rows)
            for plate, rows in self.indices.items()
            if plate.name in dims and len(rows) < plate.size
        ]


def plate_dims(site: Any) -> list[tuple[Any, int]]:
    """Each vectorised plate around a site, and the dimension of its value that runs along it."""
    frames = [frame for frame in site["cond_indep_stack"] if frame.vectorized]
    event_dim = site["fn"].event_dim
    if not is_deterministic(site) or event_dim < site["value"].dim():
        return [(frame, frame.dim - event_dim) for frame in frames]
    # By default Pyro takes all of a deterministic value for one event, so the sizes must tell.
    sizes = dict(enumerate(site["value"].shape, -event_dim))
    found = []
    for frame in frames:
        if dims := [dim for dim in (frame.dim, *sizes) if sizes.get(dim) == frame.size]:
            found.append((frame, dims[0]))
            del sizes[dims[0]]
    return found


def with_plain_subsamples(model: Program, args: tuple[Any, ...], guide_trace: Trace) -> Program:
    """The model, with any plate to which it passes a random ``subsample=`` drawing one instead.

    That changes nothing if the model reads the rows that the plate returns. If it reads its own
    copy, the plate is marked as its own.
    """

    def run(handler: Messenger, values: Mapping[str, Tensor]) -> Trace:
        return poutine.trace(Given(values)(handler(model))).get_trace(*args)

    first, second = _Passed(()), _Passed(())
    trace = poutine.trace(poutine.replay(first(model), guide_trace)).get_trace(*args)
    if not first.indices:
        return model
    values = {site["name"]: site["value"] for site in sample_sites(trace)}
    run(second, values)
    drawn = [name for name, rows in first.indices.items() if rows != second.indices.get(name)]
    if not drawn:
        return model
    with FixedSubsamples():
        log_joints = [float(run(_Passed(drawn), values).log_prob_sum()) for _ in range(2)]
    return _Passed(drawn, is_own=log_joints[0] != log_joints[1])(model)


class _Passed(Messenger):
    """Records the subsamples that a model passes. Those of ``names`` are dropped, or marked."""

    def __init__(self, names: Collection[str], is_own: bool = False) -> None:
        super().__init__()
        self.names = names
        self.is_own = is_own
        self.indices: dict[str, list[int]] = {}

    def _pyro_sample(self, msg: Any) -> None:
        if not site_is_subsample(msg) or msg["value"] is None:
            return
        if msg["name"] not in self.names:
            self.indices[msg["name"]] = torch.as_tensor(msg["value"]).tolist()
        elif self.is_own:
            msg["infer"]["is_own"] = True
        else:
            msg["fn"].subsample_size = len(msg["value"])
            msg["value"] = None


def covering(seen: Mapping[PlateSize, Tensor], limit: float = math.inf) -> list[Subsample]:
    """Subsamples whose log joints, in a weighted sum, give that of all the data.

    Args:
        seen: The subsamples of one run.
        limit: If it would take more than so many, they are random ones of equal weight.
    """
    own = [plate for plate in seen if plate.is_own]
    plates = {p: rows.device for p, rows in seen.items() if len(rows) < p.size and p not in own}
    if covering_size(seen) > limit:
        return [
            Subsample(
                {p: _shuffled(p, device)[: len(seen[p])] for p, device in plates.items()},
                1 / limit,
                Noise().next_seed() if own else None,
            )
            for _ in range(int(limit))
        ]
    batches = [_batches(_shuffled(p, device), len(seen[p])) for p, device in plates.items()]
    return [
        Subsample(
            {plate: rows for plate, (rows, _) in zip(plates, chosen, strict=True)},
            math.prod(weight for _, weight in chosen),
        )
        for chosen in itertools.product(*batches)
    ]


def covering_size(seen: Mapping[PlateSize, Tensor]) -> float:
    """How many subsamples it takes to cover all the data: none do, if the model draws its own."""
    if any(plate.is_own for plate in seen):
        return math.inf
    splits = [divmod(plate.size, len(rows)) for plate, rows in seen.items() if len(rows)]
    return math.prod(whole + 2 * bool(rest) for whole, rest in splits)


def _shuffled(plate: PlateSize, device: torch.device) -> Tensor:
    return torch.randperm(plate.size, device="cpu").to(device)


def _batches(rows: Tensor, size: int) -> list[tuple[Tensor, float]]:
    """A plate insists on its size, so copies of one row pad the last batch, and are taken off."""
    padding = -len(rows) % size
    padded = torch.cat([rows, rows[:1].repeat(padding)])
    batches = [(batch, size / len(rows)) for batch in padded.split(size)]
    return [*batches, (rows[:1].repeat(size), -padding / len(rows))] if padding else batches
