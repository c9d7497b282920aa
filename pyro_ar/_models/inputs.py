"""Checking the rows and contexts that a user gives to a module."""

from typing import Any

from torch import Tensor

from .. import _checks as checks
from .._variables import Real, Schema
from .._variables.casting import cast


def checked_rows(name: str, data: Any, schema: Schema, like: Tensor) -> Tensor:
    """Valid rows (N, D), which may have NaN cells, in the dtype and on the device of ``like``."""
    x = checks.array(name, data).detach()
    if x.dim() != 2 or x.shape[1] != len(schema):
        raise ValueError(f"{name} must have shape (rows, {len(schema)}), found {tuple(x.shape)}")
    x = cast(schema, name, x, like.dtype).to(like.device)
    schema.check(name, x, missing=True)
    return x


def checked_contexts(name: str, context: Any, x: Tensor, features: int) -> Tensor | None:
    """A valid context (N, C) for each of the rows ``x`` called ``name``, if there should be one."""
    require_context(context, features)
    if context is None:
        return None
    given = checks.array("context", context).detach()
    checks.ends_with("context", given, [features])
    if given.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"context must have a row for each of the {len(x)} in {name}, found shape "
            f"{tuple(given.shape)}"
        )
    result = cast(Schema.of([Real()] * features), "context", given, x.dtype).to(x.device)
    require_finite(result)
    return result


def require_context(context: Any, features: int) -> None:
    """Require a context if a module has features for one, and none otherwise."""
    if context is None and features:
        raise ValueError(f"this module needs a context of {features} features")
    if context is not None and not features:
        raise ValueError("a context was given, but this module has context_features=0")


def require_finite(context: Tensor) -> None:
    if not checks.holds(context.isfinite()):
        column, found = checks.first_failure(context.isfinite(), context)
        raise ValueError(f"column {column} of context holds {found}, expected a finite number")
