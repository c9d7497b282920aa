"""Interactions and changes of spread that the rows clearly show, as terms of a regression.

Early stopping shrinks whatever a network learns no faster than it learns noise, and a few held-out
rows cannot tell the two apart. A test on all the training rows can. So a model starts with the
terms that pass one, at their full size, and its networks learn the rest.
"""

from .search import GaussianMoments, find_terms, searched_rows
from .table import NO_TERMS, Terms, TermTable, stored_terms

__all__ = [
    "NO_TERMS",
    "GaussianMoments",
    "TermTable",
    "Terms",
    "find_terms",
    "searched_rows",
    "stored_terms",
]
