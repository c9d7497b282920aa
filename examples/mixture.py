"""Cluster digits with a mixture of NADEs, the class enumerated, beside k-means."""

import pyro
import pyro.distributions as dist
import shared
import torch
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score
from torch import Tensor

import pyro_ar as ar

args = shared.options(__doc__)
x, _, test, labels = shared.digits()
one_hot = torch.eye(10)

# Each class is a context. One NADE can model all the digits alone, so start the classes apart.
nade = ar.NADEModule(64, hidden=16, context_features=10, direct=False)
k_means = KMeans(10, n_init=10, random_state=0).fit(x)
ar.fit(nade, x, context=one_hot[k_means.labels_], epochs=3, progress=False)


@pyro.infer.config_enumerate
def model(x: Tensor, batch: int | None = None) -> Tensor:
    ar.register("nade", nade)
    weights = pyro.param("weights", torch.ones(10) / 10, constraint=dist.constraints.simplex)
    with pyro.plate("rows", len(x), subsample_size=batch) as rows:
        k = pyro.sample("class", dist.Categorical(weights))
        pyro.sample("x", nade(one_hot[k]), obs=x[rows])
    return k


ar.fit_guide(model, None, x, 100, progress=False)
elbo = pyro.infer.TraceEnum_ELBO(max_plate_nesting=1)
clusters = pyro.infer.infer_discrete(model, first_available_dim=-2, temperature=0)(test)

print(f"Held-out log-likelihood: {-elbo.loss(model, lambda *_: None, test) / len(test):.2f}")
for name, found in [("k-means", k_means.predict(test)), ("mixture of NADEs", clusters)]:
    print(f"Adjusted Rand index, {name}: {adjusted_rand_score(labels, found):.3f}")
samples = nade(one_hot).sample((200,))
shared.save_digits(
    args.output / "mixture.png", {"Each class's mean": samples.mean(0), "Samples": samples[:3]}
)
