"""Seeing is not doing, in the chest-clinic network of Lauritzen and Spiegelhalter (1988)."""

import shared
import torch
from pgmpy.utils import get_example_model  # unlike load_model, it needs no download

import pyro_ar as ar

shared.options(__doc__)
model = get_example_model("asia")
d = ar.BayesianNetworkModule.from_pgmpy(model)()
yes = model.states["bronc"].index("yes")

nothing = torch.full((len(d.names),), torch.nan)
bronchitis = nothing.clone()
bronchitis[d.names.index("bronc")] = yes

# Bronchitis is a sign of smoking, and so of lung cancer. Causing it would be a sign of neither.
for question, answer in [
    ("P(lung cancer)", ar.posterior(d, nothing)),
    ("P(lung cancer | bronchitis)", ar.posterior(d, bronchitis)),
    ("P(lung cancer | do(bronchitis))", ar.posterior(d.do({"bronc": yes}), nothing)),
]:
    print(f"{question:32} = {answer.probs('lung')[yes]:.4f}   exact: {bool(answer.exact)}")
