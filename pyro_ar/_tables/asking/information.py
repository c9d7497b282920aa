"""What each unknown column would tell about one of them: mutual information, from drawn rows."""

from typing import Any

import numpy as np
import pandas as pd
import torch

from ..._inference.answers.neighbours import draws_for, mutual_information
from ..._variables import Noise
from ..reading.layout import Layout
from .answers import Answers
from .questions import Question

DRAWS = 5000  # in each of two samples, for an error of about 0.01 nats
MAX_DRAWS = 50_000  # where there are many labels


def information(
    layout: Layout, answers: Answers, question: Question, column: Any
) -> pd.Series | pd.DataFrame:
    """For one row, the unknown columns, highest first. For a frame, NaN in each known cell."""
    position = layout.position("information", column)
    wanted = np.isnan(question.known)
    if not wanted[:, position].all():
        raise ValueError(
            f"given holds a value for column {column!r}, so nothing is left to learn about it; "
            "leave it out of given"
        )
    wanted[:, position] = False
    nats = np.full(wanted.shape, np.nan)
    variables = layout.variables
    count = min(max(DRAWS, draws_for(variables)), MAX_DRAWS)
    for row in np.flatnonzero(wanted.any(-1)):
        noise = Noise(0)  # so that the answer repeats, whichever rows are beside it
        own = Question(question.evidence[row : row + 1], None)
        first, second = (
            torch.from_numpy(answers.sample(own, count, noise)[:, 0]) for _ in range(2)
        )
        for other in np.flatnonzero(wanted[row]).tolist():
            pair = sorted([position, other])
            types = [variables[k] for k in pair]
            found = mutual_information(first[:, pair], second[:, pair], noise, types)
            nats[row, other] = max(found, 0)

    names = pd.Index(layout.modelled)
    frame = pd.DataFrame(nats, question.index, names).iloc[:, np.arange(len(names)) != position]
    if question.index is not None:
        return frame
    return frame.iloc[0].dropna().sort_values(ascending=False, kind="stable").rename(column)
