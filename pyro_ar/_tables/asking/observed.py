"""Synthetic rows, which stay within the training range though the model's ends are open."""

import math

import numpy as np

from ..._models.module import AutoregressiveModule
from ..._models.retyped import retyped
from ..._variables import Noise, Variable
from ..._variables.quantised import Quantised
from ..._variables.quantised.ends import closed
from ..reading.layout import Layout
from .questions import Question
from .rules import Draw
from .tied import TiedAnswers


def within_observed_range(layout: Layout, module: AutoregressiveModule, particles: int) -> Draw:
    """Draws from the model with each conditional cut to the range of its column's cells."""
    answers = TiedAnswers(layout, retyped(module, _closed)(), particles)
    anywhere = -math.inf, math.inf
    ranges = [
        column.variable.observed or anywhere
        if column.is_numeric and isinstance(column.variable, Quantised)
        else anywhere
        for column in layout.columns
    ]

    def draw(question: Question, count: int, noise: Noise) -> np.ndarray:
        # The value 0.3 lies just below a lowest cell that was worked out as 0.1 + 0.2.
        return answers.sample(question, count, noise).clip(*np.transpose(ranges))

    return draw


def _closed(variable: Variable) -> Variable:
    return closed(variable) if isinstance(variable, Quantised) else variable
