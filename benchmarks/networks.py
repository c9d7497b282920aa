"""Bayesian networks beside pgmpy, and neural conditionals beside linear ones."""

import re

import numpy as np
import pandas as pd
import torch
from common import Data, main, show, timed
from pgmpy.inference import VariableElimination
from pgmpy.models import DiscreteBayesianNetwork
from pgmpy.parameter_estimator import DiscreteBayesianEstimator
from pgmpy.utils import get_example_model  # unlike load_model, it needs no download

import pyro_ar as ar


def queries(data: Data) -> None:
    model, target = get_example_model("alarm"), "HYPOVOLEMIA"
    d, leaves = ar.BayesianNetworkModule.from_pgmpy(model)(), model.get_leaves()
    evidence = d.sample((1000,)).where(
        torch.tensor([name in leaves for name in d.names]), torch.nan
    )
    known = [
        {n: model.states[n][int(v)] for n, v in zip(d.names, row, strict=True) if n in leaves}
        for row in evidence
    ]
    engine, runs = VariableElimination(model), []
    for _ in range(5):
        theirs, slow = timed(
            lambda: [engine.query([target], row, show_progress=False).values for row in known]
        )
        ours, fast = timed(lambda: ar.posterior(d, evidence).probs(target))
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
        runs.append((slow, fast))
    slow, fast = np.median(runs, 0)
    print(
        f"\n1,000 alarm queries: pgmpy {slow:.2f} s for one node; ours {1e3 * fast:.1f} ms for "
        f"all, {slow / fast:.0f}×"
    )


def counts(data: Data) -> None:
    model = get_example_model("alarm")
    truth = ar.BayesianNetworkModule.from_pgmpy(model)
    train, test = truth().sample((2, 20_000))
    ours = ar.BayesianNetworkModule(
        dict(zip(truth.names, truth.variables, strict=True)), truth.edges
    )
    ar.fit(ours, train, progress=False)
    modules, frame = (
        {"The true network": truth, "fit": ours},
        pd.DataFrame(train.long().numpy(), columns=truth.names),
    )
    for prior in ("BDeu", "K2"):
        peer = DiscreteBayesianNetwork()
        peer.add_nodes_from(truth.names)
        peer.add_edges_from(truth.edges)
        modules[f"pgmpy, {prior}"] = ar.BayesianNetworkModule.from_pgmpy(
            peer.fit(frame, DiscreteBayesianEstimator(prior_type=prior))
        )
    show(
        "Held-out NLL after 20,000 rows of alarm",
        [{k: f"{-m().log_prob(test).mean():.3f}" for k, m in modules.items()}],
    )


def sachs(data: Data) -> None:
    df = np.log(pd.read_csv(data.file("tables/sachs.2005.continuous.txt"), sep="\t"))
    edges = re.findall(
        r"(\w+) --> (\w+)", data.file("tables/sachs.2005.ground.truth.graph.txt").read_text()
    )
    test, train = torch.tensor(df.to_numpy()).float()[torch.randperm(len(df))].tensor_split([1500])
    rows = []
    for kind in ("linear", "neural"):
        rows.append({"Conditionals": kind})
        for components in (1, 10):
            variables = dict.fromkeys(df, ar.Real(components=components))
            module = ar.BayesianNetworkModule(
                variables, edges, conditionals=dict.fromkeys(df, kind)
            )
            ar.fit(module, train, progress=False)
            nll = -module().log_prob(test)
            rows[-1][f"K={components}"] = f"{nll.mean():.2f} ± {nll.std() / len(nll) ** 0.5:.2f}"
    show("Held-out NLL of the log-transformed Sachs data", rows)


if __name__ == "__main__":
    main(__doc__, queries, counts, sachs)
