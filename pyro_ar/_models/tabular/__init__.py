"""The orderless network as tables use it. It is here so that it loads without pandas."""

from .groups import telling_groups
from .module import TableModule, skipping_holes

__all__ = ["TableModule", "skipping_holes", "telling_groups"]
