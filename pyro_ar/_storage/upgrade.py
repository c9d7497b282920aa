"""The only code that knows what earlier releases stored. It turns that into today's layout.

Version 1 of the format was written by the commits 0f6f861, f3f69c9 and 5f09bb3, each of which
added fields to a table. A file is upgraded one object at a time, from the inside out.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from torch import Tensor

from .._variables import Variable
from .table_module import TableModule

RETIRED_CLASSES = (TableModule,)  # which only a loaded file brings, and which can be saved again
GREGORIAN_DAYS = 146_097  # 400 years, after which weekdays and dates repeat together
UNCOUNTED = 1000  # training cells, where a table has no count; its scores depend on this number

Config = dict[str, Any]


def upgrade(version: int, name: str, config: Config) -> tuple[str, Config]:
    """Today's class name and arguments for an object in a file of some version."""
    if version == 1 and name == "Quantity":
        return "Quantised", _quantised(config)
    if version == 1 and name == "OrderlessNADEModule" and _has_steps(config["variables"]):
        return "TableModule", config
    if version == 1 and name == "TableDensity":
        return name, _table(**config)
    return name, config


def upgrade_guide(
    state: dict[str, Tensor], prefix: str, shapes: Mapping[str, Sequence[int]]
) -> None:
    """Complete, in place, the ``state_dict`` of a guide from before rows were whitened."""
    start = state.get(f"{prefix}start_loc_unconstrained")
    if start is not None and "cholesky" in shapes:
        state.setdefault(f"{prefix}cholesky_unconstrained", start.new_zeros(shapes["cholesky"]))


def _has_steps(variables: Sequence[Variable]) -> bool:
    """Whether a row has both a rounded quantised column and a discrete one."""
    rounded = any(variable.resolution and not variable.discrete for variable in variables)
    return rounded and any(variable.discrete for variable in variables)


def _quantised(config: Config) -> Config:
    """Spikes had widths of their own only if those differed, and at first no value had a width."""
    config = {"width": 1.0, "unit": 1.0} | config
    widths = config.get("widths") or (config["width"],) * len(config["spikes"])
    return config | {"widths": widths}


def _table(
    params: Config,
    columns: list[Config],
    module: Any,
    ignored: Sequence[Any] = (),
    holes: Sequence[Any] | None = None,
    tagged: bool = False,
) -> Config:
    from .._tables.columns.plain_data import tag, untag  # pandas is optional

    if tagged:
        params, columns, ignored = untag([params, columns, ignored])
    else:
        columns = [_untagged_column(column) for column in columns]
    columns = [_column(*pair) for pair in zip(columns, module.variables, strict=True)]
    layout = {"columns": columns, "ignored": [_ignored(*entry) for entry in ignored]}
    layout |= {"orders": [], "close": [], "ties": []}
    holes = holes or [[], []]  # the first release kept no record of them
    return {"params": tag(params), "layout": tag(layout), "holes": holes, "module": module}


def _untagged_column(column: Config) -> Config:
    """Before values had tags, an interval was the tuple of its arguments, and a zone its name."""
    import pandas as pd

    def labels(found: list[Any]) -> list[Any]:
        return [pd.Interval(*label) if isinstance(label, tuple) else label for label in found]

    if column.get("labels"):
        column["labels"] = labels(column["labels"])
    if isinstance(column["dtype"], dict):
        column["dtype"]["categories"] = labels(column["dtype"]["categories"])
    if zone := column.get("clock", {}).get("zone"):
        column["clock"]["zone"] = pd.DatetimeTZDtype(tz=zone).tz
    return column


def _column(old: Config, variable: Variable) -> Config:
    """The first release wrote only a name, a dtype, and the labels or None."""
    column = {
        "name": old["name"],
        "dtype": old["dtype"],
        "type": old.get("type", variable),
        "seen": old.get("seen", UNCOUNTED),
    }
    if old.get("labels"):
        return column | {"kind": "Labels", "labels": old["labels"]}
    column["has_outliers"] = old.get("wild", False)
    if "clock" not in old:
        return column | {"kind": "Numbers"}
    clock = dict(old["clock"])
    if suffix := clock.pop("suffix", None):
        clock["suffixes"] = (suffix,)
    column |= {"clock": clock, "origin": old["origin"], "tick": old["tick"]}
    column |= {"calendar": None, "opening": None, "horizon": None}
    if "calendar" in old and old["skips"]:
        column["calendar"] = _calendar(**old["calendar"])
    elif "calendar" in old:
        column["opening"] = _opening(column, variable, old["calendar"])
    return column | {"kind": "Times"}


def _calendar(step: int, closed: Mapping[str, list[int]], strays: list[int]) -> Config:
    """A calendar listed the closed parts of its cycles, and the times in those that stayed open.

    Its column counted open ticks from 1970, which are the steps of rates that are all 0 or 1.
    """
    from .._tables.times.rates import DAY, cycles

    slot = next(n for n in range(step, DAY + 1, step) if n >= 1800 and DAY % n == 0)
    rates = {
        name: [float(part not in parts) for part in range(cycles(slot)[name].parts)]
        for name, parts in closed.items()
    }
    slot = slot if rates.keys() & {"time_of_day", "time_of_week"} else DAY
    days = GREGORIAN_DAYS if rates.keys() & {"day_of_month", "day_of_year"} else 7
    return {
        "rates": rates,
        "slot": slot,
        "ticks_in_slot": slot // step,
        "zero": 0.0,
        "slots": (0, days * DAY // slot),
        "markers": [float(second // step) for second in strays],
    }


def _opening(column: Config, variable: Any, calendar: Config) -> Config:
    """Some columns counted every tick, and only their samples kept the calendar."""
    from .._tables.times.calendars import Calendar
    from .._tables.times.column import Times

    times = Times.load(**column, variable=variable)
    inner = np.array(variable.knots[1:-1] or variable.knots)  # without any far marker
    flat = Calendar.flat(inner, times.seconds, times.wall_seconds)
    old = _calendar(**calendar)
    markers = sorted(variable.spikes)
    return asdict(flat) | {"rates": old["rates"], "slot": old["slot"], "markers": markers}


def _ignored(place: int, name: Any, dtype: Any, empty: bool = False) -> list[Any]:
    return [place, name, dtype, empty]
