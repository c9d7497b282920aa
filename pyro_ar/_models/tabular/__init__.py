"""The orderless network as tables use it. It is here so that it loads without pandas."""

from .module import TableModule

__all__ = ["TableModule"]
