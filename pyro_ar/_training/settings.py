"""The options of ``fit``, checked, with a model's defaults filled in."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .. import _checks as checks
from .._models.objective import Defaults


class Settings(NamedTuple):
    """Those of one run. ``fit`` describes them."""

    epochs: int
    batch_size: int
    repeats: int  # of each row in an epoch
    lr: float
    beta2: float
    weight_decay: float
    l1: float
    patience: int
    progress: bool


def candidates(
    options: Mapping[str, Any], defaults: Defaults, rows: int, validated: bool
) -> list[Settings]:
    """The settings for so many training rows, with each value of ``l1`` that is to be tried."""
    given = {name: value for name, value in options.items() if value is not None}

    def count(name: str, default: int) -> int:
        return checks.whole(name, given.get(name, default), 1)

    batch_size = count("batch_size", defaults.batch_size)
    repeats = max(round(defaults.least_rows_in_an_epoch / rows), 1)
    steps = math.ceil(rows * repeats / batch_size)  # in an epoch
    lr = checks.non_negative("lr", given.get("lr", defaults.lr))
    if lr == 0:
        raise ValueError("lr must be positive, found 0")
    settings = Settings(
        epochs=count("epochs", min(defaults.max_epochs, math.ceil(defaults.max_steps / steps))),
        batch_size=batch_size,
        repeats=repeats,
        lr=lr,
        beta2=defaults.beta2,
        weight_decay=checks.non_negative("weight_decay", given.get("weight_decay", 0.0)),
        l1=0.0,
        patience=count("patience", max(2, math.ceil(defaults.patience_steps / steps))),
        progress=given.get("progress", False),
    )

    penalties = given.get("l1", defaults.l1 if validated else defaults.l1[0])
    penalties = penalties if isinstance(penalties, Sequence) else [penalties]
    if not penalties:
        raise ValueError("l1 is empty, expected a number or some numbers to choose from")
    if len(penalties) > 1 and not validated:
        raise ValueError("choosing among several values of l1 needs validation rows")
    return [settings._replace(l1=checks.non_negative("l1", penalty)) for penalty in penalties]
