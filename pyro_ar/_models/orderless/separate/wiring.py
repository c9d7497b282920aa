"""Which inputs each column's own network reads."""

import numpy as np

from ...._variables import Schema
from ...._variables.quantised.grid import stacked

PAIRS = 1024  # of a column and one that it reads: every pair up to 32 columns
FEWEST_READ = 8  # columns, however wide the row; the Gaussian still reads all the numbers
BLOCK = 8  # outputs of one column that are computed together
HINTS = 2  # the Gaussian's mean and log-deviation of the column itself


class Wiring:
    """Index tables for D networks, each of which reads K other columns.

    A row's features are the hints (2D), the mask (D) and the inputs (I). A network takes its own
    hints, the mask of the columns that it reads and their inputs. An index past the end pads to W.
    """

    def __init__(self, schema: Schema, starts: np.ndarray, read: np.ndarray) -> None:
        size, count = read.shape
        self.read = read  # (D, K)
        self.width = input_width(starts)
        self.padding = 3 * size + int(starts[-1])
        self.features = np.full((size, self.width), self.padding)  # (D, W)
        self.groups = np.full((size, self.width), count)  # which of the K it is from; K for none
        for column, others in enumerate(read):
            inputs = [np.arange(starts[other], starts[other + 1]) for other in others]
            own = [[column, size + column], 2 * size + others, *(3 * size + i for i in inputs)]
            used = sum(map(len, own))
            self.features[column, :used] = np.concatenate(own)
            places = np.arange(count)
            self.groups[column, HINTS:used] = [*places, *places.repeat(np.diff(starts)[others])]

        self.output_columns = np.arange(size).repeat(np.diff(schema.output_start))  # (O,)
        by_column = np.split(np.arange(schema.outputs), schema.output_start[1:-1])
        blocks = [
            own[k : k + BLOCK].tolist() for own in by_column for k in range(0, len(own), BLOCK)
        ]
        padded = stacked(blocks, -1)
        self.blocks = padded.clip(min=0)  # (B, BLOCK), outputs
        self.block_columns = self.output_columns[self.blocks[:, 0]]  # (B,)
        self.unblock = np.flatnonzero(padded >= 0)  # (O,)

    def earlier(self, rank: np.ndarray) -> np.ndarray:
        """The ``features`` (D, W), without the later columns in an order with this ``rank``."""
        before = np.pad(rank[self.read] < rank[:, None], [(0, 0), (0, 1)], constant_values=True)
        return np.where(np.take_along_axis(before, self.groups, -1), self.features, self.padding)

    def arranged(self, column: int, later: list[int], rest: bool) -> tuple[np.ndarray, np.ndarray]:
        """Lay out one network's hints, then each ``later`` column's mask and inputs, then any rest.

        Returns:
            Where the rest lies among a row's mask and inputs, and the place (1, W) of each feature.
        """
        size, count = self.read.shape
        groups = self.groups[column]
        is_later = np.isin(groups, self.read[column].searchsorted(later))
        others = np.flatnonzero(~is_later & (groups < count) & rest)
        own = np.flatnonzero(is_later)
        slots = np.concatenate([range(HINTS), own[np.argsort(groups[own], kind="stable")], others])
        places = np.full((1, self.width), self.width)
        places[0, slots] = range(len(slots))
        return self.features[column, others] - HINTS * size, places


def columns_read(size: int) -> int:
    """K, in a row of so many columns."""
    return min(max(PAIRS // size, FEWEST_READ), size - 1)


def input_width(starts: np.ndarray) -> int:
    """W, which has room for any K columns, given where (D + 1,) each column's inputs begin."""
    count = columns_read(len(starts) - 1)
    return HINTS + count + int(np.sort(np.diff(starts))[::-1][:count].sum())


def neighbours(size: int) -> np.ndarray:
    """The columns (D, K) that are read before any data is seen: the nearest on either side."""
    steps = np.arange(columns_read(size))
    offsets = (steps // 2 + 1) * np.where(steps % 2, 1, -1)
    return np.sort((np.arange(size)[:, None] + offsets) % size, -1)
