"""The recurrence, compiled by Numba: ``a += value * W[slot]``, ``output = V[o] . act(a)``.

Each kernel does share ``task`` of ``tasks``. A bias with B rows serves row n from ``n % B``, and
so do ``slots``, ``loc``, ``scale`` and ``tails``. A kernel takes the fields of its records as one
flat tuple. Nothing here checks an index: ``Schema.sparse`` clamps the slots, and the backend checks
the shapes.

All work on a *tile* of rows and a *block* of positions at a time. The block's weights then stay in
the second-level cache, while each *group* of the tile's rows takes its turn in the first.
"""
