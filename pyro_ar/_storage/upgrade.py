"""The only code that knows what earlier releases stored. It turns that into today's layout.

Version 1 of the format was written by the commits 0f6f861, f3f69c9 and 5f09bb3, each of which
added fields to a table. A file is upgraded one object at a time, from the inside out.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from .._variables import Variable
from .table_module import TableModule

RETIRED_CLASSES = (TableModule,)  # which only a loaded file brings, and which can be saved again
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
    timing = {name: old[name] for name in ("clock", "origin", "tick")}
    timing |= {"calendar": old.get("calendar"), "skips": old.get("skips", False)}
    return column | {"kind": "Times"} | timing


def _ignored(place: int, name: Any, dtype: Any, empty: bool = False) -> list[Any]:
    return [place, name, dtype, empty]
