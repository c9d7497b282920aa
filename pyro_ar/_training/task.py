"""What every run within one ``fit`` works with."""

from typing import NamedTuple

from .._variables import Noise
from .learner import Learner
from .rows import Rows
from .team import Team


class Task(NamedTuple):
    learner: Learner
    train: Rows
    valid: Rows | None
    team: Team
    noise: Noise  # the same on every rank
