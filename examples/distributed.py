"""Fit a NADE on several processes.

    torchrun --standalone --nproc-per-node=2 examples/distributed.py

Every process passes the same data. `fit` joins the process group and shares out each batch.
"""

import os

import shared

import pyro_ar as ar

shared.options(__doc__)
x, _, test, _ = shared.digits()
nade = ar.NADEModule(64, hidden=128)
ar.fit(nade, x)
print(
    f"Rank {os.environ.get('RANK', 0)}: held-out log-likelihood {nade().log_prob(test).mean():.4f}"
)
