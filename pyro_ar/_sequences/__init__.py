"""The recurrent NADE, a model of sequences (Boulanger-Lewandowski, Bengio and Vincent, 2012)."""

from .module import SequenceModule

__all__ = ["SequenceModule"]
