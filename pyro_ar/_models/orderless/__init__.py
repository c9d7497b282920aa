"""The orderless NADE: networks that are an autoregressive model in every order."""

from .distribution import OrderlessNADE
from .module import OrderlessNADEModule
from .separate.weights import MAX_SEPARATE

__all__ = ["MAX_SEPARATE", "OrderlessNADE", "OrderlessNADEModule"]
