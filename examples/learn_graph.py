"""Learn a graph of 442 diabetes patients, draw it, fit it, and use its nodes in a Pyro model.

Data: Efron, Hastie, Johnstone and Tibshirani (2004), as scikit-learn ships it. The picture needs
Graphviz's `dot` program.
"""

import shutil

import pyro
import shared
import torch
from sklearn.datasets import load_diabetes

import pyro_ar as ar

args = shared.options(__doc__)
df = load_diabetes(as_frame=True, scaled=False).frame
blood = ["cholesterol", "ldl", "hdl", "cholesterol / hdl", "log triglycerides", "glucose"]
df.columns = ["age", "sex", "bmi", "pressure", *blood, "progression"]
df["sex"] -= 1
variables = dict.fromkeys(df, ar.Real(components=2)) | {"sex": ar.Binary()}
x = torch.tensor(df.to_numpy(dtype="float32"))
train, test = x[torch.randperm(len(x))].split(380)

# Nothing here changes age or sex, and the progression was measured a year after the rest.
forbidden = [(name, given) for name in variables for given in ("age", "sex")]
forbidden += [("progression", name) for name in variables]
edges = ar.learn_edges(variables, train, forbidden=forbidden, progress=False)
print(f"{len(edges)} edges. Parents of progression:", [p for p, c in edges if c == "progression"])

unlinked = ar.BayesianNetworkModule(variables, [])
network = ar.BayesianNetworkModule(variables, edges, hidden=16)
for label, module in [("without edges", unlinked), ("with them", network)]:
    ar.fit(module, train, progress=False)
    print(f"Held-out log-likelihood {label}: {module().log_prob(test).mean():.2f}")


def model():
    """The learned nodes, and one more: a clinic refers patients whose disease moves fast."""
    values = network().sample_sites()
    logits = (values["progression"] - 200) / 20
    return pyro.sample("referred", pyro.distributions.Bernoulli(logits=logits))


# These rows come from no experiment, so this is what would follow if the arrows are causes.
for bmi in (22.0, 32.0):
    with pyro.plate("patients", 10_000):
        referred = pyro.do(model, {"bmi": torch.tensor(bmi)})()
    print(f"Referred under do(bmi = {bmi:.0f}): {referred.mean():.0%}")

graph = pyro.render_model(model)
print("Saved", graph.save(args.output / "learn_graph.gv"))
if shutil.which("dot"):
    print("Saved", graph.render(outfile=args.output / "learn_graph.png"))
