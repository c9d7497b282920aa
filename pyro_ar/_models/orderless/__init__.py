"""The orderless NADE: one deep network that is an autoregressive model in every order."""

from .distribution import OrderlessNADE
from .module import OrderlessNADEModule

__all__ = ["OrderlessNADE", "OrderlessNADEModule"]
