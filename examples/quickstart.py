"""Fit FVSBN and NADE to handwritten digits and RNADE to tumour measurements, beside baselines."""

import pyro
import pyro.distributions as dist
import shared
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_breast_cancer

import pyro_ar as ar

args = shared.options(__doc__)
digits, _, test_digits, _ = shared.digits()
cells = torch.tensor(load_breast_cancer().data[:, :10]).float()
cells, test_cells = cells[torch.randperm(len(cells))].split(470)

fvsbn, nade, rnade = ar.FVSBNModule(64), ar.NADEModule(64), ar.RNADEModule(10)
curves = {
    "FVSBN": ar.fit(fvsbn, digits),
    "NADE": ar.fit(nade, digits),
    "RNADE": ar.fit(rnade, cells),
}

# The same kind of module as a Pyro likelihood.
in_pyro = ar.NADEModule(64, hidden=128)


def model() -> None:
    ar.register("nade", in_pyro)
    with pyro.plate("rows", len(digits), subsample_size=100) as rows:
        pyro.sample("x", in_pyro(), obs=digits[rows])


ar.fit_guide(model, None)

on_digits = {
    "independent pixels": dist.Bernoulli((digits.sum(0) + 0.5) / (len(digits) + 1)).to_event(1),
    "FVSBN": fvsbn(),
    "NADE": nade(),
    "NADE in Pyro": in_pyro(),
}
on_cells = {
    "independent Gaussians": dist.Normal(cells.mean(0), cells.std(0)).to_event(1),
    "Gaussian": dist.MultivariateNormal(cells.double().mean(0), cells.double().T.cov()),
    "RNADE": rnade(),
}
print("\nHeld-out log-likelihood in nats a row (higher is better)")
for data, x, models in [("digits", test_digits, on_digits), ("tumours", test_cells, on_cells)]:
    for name, d in models.items():
        print(f"  {data:8} {name:22} {d.log_prob(x).mean():7.2f}")

figure = Figure(figsize=(11, 5.6), layout="constrained")
axes = figure.subplot_mosaic(
    [["data", "independent pixels", "NADE"], ["digit curves", "cell curves", "cells"]]
)
shared.show_digits(axes["data"], test_digits[:32].view(4, 8, 64), "Held-out digits")
for name in ("independent pixels", "NADE"):
    shared.show_digits(axes[name], on_digits[name].sample((4, 8)), f"Samples: {name}")
for (name, result), colour in zip(curves.items(), ["C0", "C1", "C2"], strict=True):
    panel = axes["cell curves" if name == "RNADE" else "digit curves"]
    panel.plot(result.train_nll, colour + ":", label=f"{name}, training")
    panel.plot(result.validation_nll, colour, label=f"{name}, validation")
    panel.set(xlabel="epoch", ylabel="negative log-likelihood")
    panel.legend(frameon=False)
axes["cells"].scatter(*cells[:, [0, 3]].T, s=14, color="0.7", label="tumours")
axes["cells"].scatter(*rnade().sample((300,))[:, [0, 3]].T, s=3, color="C2", label="RNADE samples")
axes["cells"].set(xlabel="radius", ylabel="area")
axes["cells"].legend(frameon=False)
figure.savefig(args.output / "quickstart.png", dpi=90)
print(f"Saved {args.output / 'quickstart.png'}")
