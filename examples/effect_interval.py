"""A prior on a network's weights gives an effect an interval, here from 80 simulated patients."""

import pyro
import pyro.distributions as dist
import shared
import torch
from pyro.infer.autoguide import AutoMultivariateNormal, init_to_mean
from pyro.nn.module import PyroSample, to_pyro_module_
from torch import Tensor

import pyro_ar as ar

shared.options(__doc__)
steps, draws = 800, 1000

# The severely ill are treated more often, so the treatment looks useless. It adds 1 to health.
severity = torch.randn(80)
treated = torch.bernoulli(severity.sigmoid())
health = treated - 1.2 * severity + 0.7 * torch.randn(80)
x = torch.stack([severity, treated, health], -1)

number = ar.Real(components=1)
variables = {"severity": number, "treated": ar.Binary(), "health": number}
edges = [("severity", "treated"), ("severity", "health"), ("treated", "health")]
kinds = dict.fromkeys(variables, "linear")
network = ar.BayesianNetworkModule(variables, edges, conditionals=kinds)
network.initialize(x)  # standardises the columns, so that one prior suits every weight

to_pyro_module_(network)
for node in network.nodes:
    for name, weight in list(node.named_parameters()):
        setattr(node, name, PyroSample(dist.Normal(0.0, 2.0).expand(weight.shape).to_event()))


def model(x: Tensor) -> None:
    d = network()  # outside the plate of rows: inside it, each row would get its own weights
    with pyro.plate("patients", len(x), dim=-1):
        pyro.sample("x", d, obs=x)


guide = AutoMultivariateNormal(model, init_loc_fn=init_to_mean)
elbo = pyro.infer.Trace_ELBO(num_particles=8, vectorize_particles=True, max_plate_nesting=1)
shared.train(model, guide, elbo, steps, 0.05, x)

# One distribution, of batch shape (draws, 1), holds a network for each draw of the weights.
with torch.no_grad(), pyro.plate("draws", draws, dim=-2):
    d = pyro.condition(network, guide(x))()
with_it, without = d.counterfactual(x, {"treated": torch.tensor([1, 0]).view(2, 1, 1)})[..., 2]
effects = (with_it - without).mean(-1)
low, middle, high = effects.quantile(torch.tensor([0.05, 0.5, 0.95]))

difference = health[treated == 1].mean() - health[treated == 0].mean()
print(f"The treated minus the untreated: {difference:.2f}")
print(f"The effect on these patients: {middle:.2f}, with a 90% interval of {low:.2f} to {high:.2f}")
