"""A frame with one best guess in each of its holes."""

import numpy as np
import pandas as pd

from ..reading.layout import Layout
from .answers import Answers
from .rules import RowRules


def imputed(frame: pd.DataFrame, layout: Layout, answers: Answers) -> pd.DataFrame:
    """A copy whose filled cells keep the table's rules."""
    x = layout.read(frame).x
    missing = np.stack([frame[name].isna().to_numpy() for name in layout.modelled], -1)
    holed = missing.any(-1)
    x[holed] = answers.filled(x[holed])
    rules = RowRules.of(layout)
    timeline = layout.timeline
    if related := {*rules.columns, *(k for group in timeline.close for k in group)}:
        known = layout.true_cells(frame[holed], related)  # even those beyond the range
        filled = timeline.untied(timeline.moved(x[holed], timeline.lags(known)), known)
        filled = np.where(np.isnan(known), filled, known)
        x[holed] = rules.mended(filled, missing[holed])
    result = frame.reset_index(drop=True).copy()
    for k, column in enumerate(layout.columns):
        result[column.name] = column.fill(frame[column.name], x[:, k])
    return result.set_axis(frame.index)
