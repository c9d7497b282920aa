"""Graphs learned from data, beside pgmpy's hill climbing and PC."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from common import Data, hide, main, show, timed
from pgmpy.causal_discovery import PC, HillClimbSearch
from pgmpy.utils import get_example_model  # unlike load_model, it needs no download
from torch import Tensor

import pyro_ar as ar

Edge = tuple[str, str]

NETWORKS = ("alarm", "child", "insurance")
CURVES = (
    lambda z: z,
    np.abs,
    np.square,
    lambda z: np.tanh(2 * z),
    lambda z: np.sin(2 * z),
    lambda z: np.exp(-z * z),
    lambda z: np.maximum(z, 0),
)
# The protein on which each reagent acts (Sachs et al. 2005).
REAGENTS = {
    "aktinhib": "akt",
    "g0076": "pkc",
    "psitect": "pip2",
    "u0126": "mek",
    "pma": "pkc",
    "b2camp": "pka",
}


@dataclass
class Problem:
    """Rows, and the graph that made them."""

    variables: dict
    x: Tensor
    edges: list[Edge]

    def ours(self, **options: object) -> list[Edge]:
        return ar.learn_edges(self.variables, self.x, progress=False, **options)

    def hill_climbing(self, score: str) -> list[Edge]:
        search = HillClimbSearch(scoring_method=score, return_type="dag", show_progress=False)
        return list(search.fit(self.frame(score.endswith("-g"))).causal_graph_.edges())

    def pc(self, test: str) -> list[Edge]:
        search = PC(variant="stable", ci_test=test, n_jobs=1, show_progress=False)
        return list(search.fit(self.frame(test == "pearsonr")).skeleton_.edges())

    def frame(self, numeric: bool) -> pd.DataFrame:
        df = pd.DataFrame(self.x.double().numpy(), columns=list(self.variables))
        return df if numeric else df.astype(int).astype("category")

    def with_holes(self, share: float) -> "Problem":
        return Problem(self.variables, hide(self.x, share), self.edges)

    def errors(self, found: list[Edge]) -> int:
        """Wrong and missing links, whichever way they point."""
        return len(links(found) ^ links(self.edges))

    def reversed(self, found: list[Edge]) -> int:
        return sum((child, parent) in self.edges for parent, child in found)


def links(edges: Iterable[Edge]) -> set[frozenset[str]]:
    return set(map(frozenset, edges))


def network_problem(name: str, seed: int) -> Problem:
    """5,000 rows of one of pgmpy's networks, with the columns shuffled."""
    truth = ar.BayesianNetworkModule.from_pgmpy(get_example_model(name))
    torch.manual_seed(seed)
    columns = torch.randperm(len(truth.names)).tolist()
    variables = {truth.names[column]: truth.variables[column] for column in columns}
    return Problem(variables, truth().sample((5000,))[:, columns], truth.edges)


def curved_problem(nodes: int, rows: int, seed: int) -> Problem:
    """Each node sums curves of one to three parents. A quarter of the nodes are binary."""
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    names = [f"x{number}" for number in rng.permutation(nodes)]
    binary = set(rng.choice(names, round(nodes / 4), replace=False))
    cells, edges = {}, []
    for place, name in enumerate(names):
        total = np.zeros(rows)
        for index in rng.choice(place, min(place, rng.integers(1, 4)), replace=False):
            parent = names[index]
            edges.append((parent, name))
            effect = standardize(cells[parent])
            if parent not in binary:
                effect = standardize(CURVES[rng.integers(len(CURVES))](effect))
            total += rng.choice([-1, 1]) * rng.uniform(0.5, 1.2) * effect
        if name in binary:
            cells[name] = 1.0 * (2 * total + rng.logistic(size=rows) > 0)
        else:
            cells[name] = total + rng.uniform(0.4, 1.0) * rng.normal(size=rows)
    variables = {name: ar.Binary() if name in binary else ar.Real() for name in sorted(names)}
    return Problem(variables, torch.tensor(np.stack([cells[n] for n in variables], 1)), edges)


def standardize(x: np.ndarray) -> np.ndarray:
    return (x - x.mean()) / x.std()


def networks(data: Data) -> None:
    rows = []
    for name in NETWORKS:
        problem = network_problem(name, seed=0)
        rows.append(
            {
                "Network": name,
                "Edges": len(problem.edges),
                "learn_edges": problem.errors(problem.ours()),
                "With 10% holes": problem.errors(problem.with_holes(0.1).ours()),
                "Hill climbing, BIC": problem.errors(problem.hill_climbing("bic-d")),
                "Hill climbing, BDeu": problem.errors(problem.hill_climbing("bdeu")),
                "PC": problem.errors(problem.pc("chi_square")),
            }
        )
    show("Wrong or missing links, from 5,000 rows", rows)


def curves(data: Data) -> None:
    rows = []
    for seed in range(5):
        problem = curved_problem(15, 2000, seed)
        found = problem.ours()
        rows.append(
            {
                "Graph": seed,
                "Edges": len(problem.edges),
                "learn_edges": problem.errors(found),
                "Reversed": problem.reversed(found),
                "With 10% holes": problem.errors(problem.with_holes(0.1).ours()),
                "Hill climbing": problem.errors(problem.hill_climbing("bic-g")),
                "PC": problem.errors(problem.pc("pearsonr")),
            }
        )
    means = pd.DataFrame(rows).mean().round(1).to_dict() | {"Graph": "Mean"}
    show("Wrong or missing links among 15 curved variables, from 2,000 rows", [*rows, means])


def sachs(data: Data) -> None:
    df = pd.read_csv(data.file("tables/sachs.2005.with_conditions.txt"), sep="\t")
    text = data.file("tables/sachs.2005.ground.truth.graph.txt").read_text()
    consensus = re.findall(r"(\w+) --> (\w+)", text)
    proteins = df.iloc[:, :11]
    weights = pd.DataFrame(1.0, proteins.index, proteins.columns)
    for reagent, protein in REAGENTS.items():
        weights.loc[df[reagent] == 1, protein] = 0.0
    experiments = torch.tensor(weights.to_numpy())

    numbers = Problem(
        dict.fromkeys(proteins, ar.Real()), torch.tensor(proteins.to_numpy()), consensus
    )
    thirds = proteins.apply(pd.qcut, q=3, labels=False).to_numpy()
    levels = Problem(dict.fromkeys(proteins, ar.Nominal(3)), torch.tensor(thirds), consensus)
    # Each reagent shifts many proteins, so here the condition is a parent of them all.
    condition = df.groupby(list(df.columns[11:])).ngroup().to_numpy()
    adjusted = Problem(
        numbers.variables | {"condition": ar.Nominal(int(condition.max()) + 1)},
        torch.tensor(np.column_stack([proteins, condition])),
        consensus,
    )
    shifts = [("condition", protein) for protein in proteins]
    padded = torch.nn.functional.pad(experiments, (0, 1), value=1.0)
    graphs = {
        "learn_edges, rows pooled": numbers.ours(),
        "learn_edges, with weights": numbers.ours(weights=experiments),
        "learn_edges, with weights and the condition as a node": [
            edge for edge in adjusted.ours(weights=padded, required=shifts) if edge not in shifts
        ],
        "Hill climbing, linear": numbers.hill_climbing("bic-g"),
        "Hill climbing, three levels": levels.hill_climbing("bic-d"),
        "PC, linear": numbers.pc("pearsonr"),
    }
    rows = [
        {
            "Method": method,
            "Found": len(links(found) & links(consensus)),
            "Extra": len(links(found) - links(consensus)),
            "Wrong or missing": numbers.errors(found),
            "Reversed": "" if method.startswith("PC") else numbers.reversed(found),
        }
        for method, found in graphs.items()
    ]
    show(f"Links against the {len(consensus)} of the Sachs consensus graph", rows)


def times(data: Data) -> None:
    rows = []
    for name in NETWORKS:
        problem = network_problem(name, seed=0)
        _, ours = timed(problem.ours)
        _, theirs = timed(problem.hill_climbing, "bic-d")
        rows.append(
            {
                "Network": name,
                "learn_edges": f"{ours:.1f}",
                "Hill climbing, BIC": f"{theirs:.1f}",
                "Ratio": f"{theirs / ours:.1f}×",
            }
        )
    show("Seconds for 5,000 rows", rows)


def large(data: Data) -> None:
    problem = curved_problem(100, 10_000, seed=0)
    found, seconds = timed(problem.ours)
    print(
        f"\n100 curved variables, 10,000 rows: {seconds:.0f} s; of {len(problem.edges)} edges, "
        f"{problem.errors(found)} wrong or missing and {problem.reversed(found)} reversed"
    )


if __name__ == "__main__":
    main(__doc__, networks, curves, sachs, times, large)
