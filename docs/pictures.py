"""The manual's pictures. Each is drawn from the variables that its page's code leaves behind."""

import itertools

import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from torch import Tensor

SPECIES = {"Adelie": "#0072b2", "Chinstrap": "#e69f00", "Gentoo": "#009e73"}
BLUE, ORANGE, GREEN = SPECIES.values()


def ring(page: dict) -> Figure:
    clouds = {
        "The readings": page["readings"],
        "Draws from the learned prior": page["prior"]().sample((len(page["readings"]),)),
        "Each reading, corrected": page["corrected"],
    }
    figure = Figure(figsize=(9.6, 3.6), layout="constrained")
    panels = figure.subplots(1, 3, sharex=True, sharey=True)
    for axes, (title, points) in zip(panels, clouds.items(), strict=True):
        axes.scatter(*points.T, s=5, color=BLUE, linewidths=0)
        axes.add_patch(Circle((0, 0), 1, fill=False, color=ORANGE, label="the true ring"))
        axes.set(title=title, aspect="equal", xlim=(-1.8, 1.8), ylim=(-1.8, 1.8))
        axes.set(xticks=[], yticks=[])
    panels[-1].legend(frameon=False, loc="lower right")
    return figure


def penguins(page: dict) -> Figure:
    table, real = page["table"], page["df"]
    columns = ["bill_length_mm", "body_mass_g"]
    figure = Figure(figsize=(9.6, 3), layout="constrained")
    before, after, answers = figure.subplots(1, 3, sharex=True, sharey=True)
    for axes, rows in [(before, real), (after, table.sample(len(real)))]:
        for species, colour in SPECIES.items():
            own = rows.loc[rows.species == species, columns]
            axes.scatter(*own.to_numpy(float).T, s=9, color=colour, label=species)

    lengths = torch.linspace(32.5, 59.5, 55).tolist()
    masses = range(2700, 6301, 75)
    grid = pd.DataFrame(itertools.product(lengths, masses), columns=columns)
    shares = table.query("species", grid.reindex(columns=real.columns))[list(SPECIES)]
    colours = shares.to_numpy() @ [to_rgb(colour) for colour in SPECIES.values()]
    image = colours.clip(0, 1).reshape(len(lengths), len(masses), 3).swapaxes(0, 1)
    answers.pcolormesh(lengths, masses, image)
    answers.plot(49, 3700, "k*", markersize=10)

    before.set(title="The table", ylabel="body mass (g)")
    before.legend(frameon=False, loc="upper left", handletextpad=0, borderaxespad=0)
    after.set(title="New rows from the model")
    answers.set(title="Which species? (★: the query)")
    for axes in figure.axes:
        axes.set(xlabel="bill length (mm)", xlim=(32, 60))
    return figure


def table_report(page: dict) -> Figure:
    return page["figure"]


def show_digits(axes: Axes, images: Tensor) -> None:
    """Draw images (rows, columns, 64) in a grid, each 10 pixels from the next."""
    padded = torch.nn.functional.pad(images.unflatten(-1, (8, 8)), (1, 1, 1, 1))
    axes.imshow(padded.transpose(1, 2).flatten(0, 1).flatten(1), cmap="Greys", vmin=0, vmax=1)
    axes.set(xticks=[], yticks=[], frame_on=False)
    axes.tick_params(length=0)


def tutorial_chain(page: dict) -> Figure:
    digit = page["test"][page["test_labels"] == 0][0]
    figure = Figure(figsize=(8, 2.2), layout="constrained")
    for axes, cell in zip(figure.subplots(1, 5), [3, 13, 28, 42, 53], strict=True):
        image = (1 - digit)[:, None].repeat(1, 3)
        image[cell] = torch.tensor(to_rgb(ORANGE))
        image[cell + 1 :] = torch.tensor(to_rgb("#cfe3f0"))
        axes.imshow(image.view(8, 8, 3))
        axes.set(xticks=[], yticks=[], title=f"pixel {cell + 1}")
        axes.set(xlabel=f"P(black) = {page['nade']().conditional(digit, cell).mean:.2f}")
    return figure


def tutorial_wiring(page: dict) -> Figure:
    figure = Figure(figsize=(8, 2.6), layout="constrained")
    fvsbn, nade = figure.subplots(1, 2)

    def box(axes: Axes, place: tuple, text: str, colour: str) -> None:
        style = {"boxstyle": "round,pad=0.35", "facecolor": colour, "edgecolor": "0.4"}
        axes.text(*place, text, ha="center", va="center", fontsize=11, bbox=style)

    def arrow(axes: Axes, start: tuple, end: tuple) -> None:
        style = {"arrowstyle": "-|>", "color": "0.3", "shrinkA": 14, "shrinkB": 15}
        axes.annotate("", end, start, arrowprops=style)

    for axes, title in [(fvsbn, "FVSBN"), (nade, "NADE")]:
        axes.set(title=title, xlim=(-0.5, 4.5), ylim=(-0.3, 2.3))
        axes.axis("off")
        for i in range(1, 5):
            box(axes, (i, 0), f"$x_{i}$", "white")
            box(axes, (i, 2), f"$p_{i}$", "#fbe3b0")
        axes.text(0.6, 0, "cells", ha="right", va="center")
        axes.text(0.6, 2, "predictions", ha="right", va="center")
    for earlier, later in itertools.combinations(range(1, 5), 2):
        arrow(fvsbn, (earlier, 0), (later, 2))
    nade.text(0.6, 1, "summary", ha="right", va="center")
    for i in range(1, 5):
        box(nade, (i, 1), f"$a_{i}$", "#cfe3f0")
        arrow(nade, (i, 1), (i, 2))
    for i in range(1, 4):
        arrow(nade, (i, 0), (i + 1, 1))
        arrow(nade, (i, 1), (i + 1, 1))
    return figure


def tutorial_samples(page: dict) -> Figure:
    models = [page["coins"], page["fvsbn"](), page["nade"]()]
    figure = Figure(figsize=(8, 2), layout="constrained")
    axes = figure.subplots()
    show_digits(axes, torch.stack([page["test"][:16], *(d.sample((16,)) for d in models)]))
    axes.set_yticks([4.5, 14.5, 24.5, 34.5], ["Real", "Coins", "FVSBN", "NADE"])
    return figure


def tutorial_rnade(page: dict) -> Figure:
    d = page["rnade"]()
    lengths, depths = torch.linspace(30, 60, 90), torch.linspace(12, 23, 90)
    density = d.log_prob(torch.cartesian_prod(lengths, depths)).exp().view(90, 90)
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    joint, curves = figure.subplots(1, 2, sharey=True, width_ratios=[3, 2])
    joint.contourf(lengths, depths, density.T, levels=8, cmap="Blues")
    joint.scatter(*page["bills"].T, s=3, color="0.2")
    for length, colour in [(37, GREEN), (50, ORANGE)]:
        depth = d.conditional(torch.tensor([length, torch.nan]), 1)
        joint.axvline(length, color=colour)
        curves.plot(depth.log_prob(depths).exp(), depths, color=colour, label=f"{length} mm long")
    joint.set(title="Real bills, and the learned density")
    joint.set(xlabel="bill length (mm)", ylabel="bill depth (mm)")
    curves.set(title="Depth given length", xlabel="density")
    curves.legend(frameon=False, loc="lower right")
    return figure


def tutorial_writer(page: dict) -> Figure:
    figure = Figure(figsize=(5.5, 1.9), layout="constrained")
    axes = figure.subplots()
    show_digits(axes, page["writer"](page["one_hot"]).sample((3,)))
    axes.set_xticks([10 * label + 4.5 for label in range(10)], range(10))
    return figure


def learned_prior(page: dict) -> Figure:
    guesses = {"Readings": page["readings"], "Corrected": page["corrected"]}
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, (title, sizes) in zip(panels, guesses.items(), strict=True):
        axes.scatter(*page["truth"].T, s=14, color="0.8", label="the true sizes, never shown")
        axes.scatter(*sizes.T, s=10, color=BLUE)
        axes.set(title=title, xlabel="flipper length (mm)")
    panels[0].set(ylabel="body mass (g)")
    panels[1].legend(frameon=False, loc="upper left")
    return figure


def forecast_fan(page: dict) -> Figure:
    years = 1950 + torch.arange(len(page["x"])) / 12
    figure = Figure(figsize=(8, 3), layout="constrained")
    axes = figure.subplots()
    for share, alpha in [(0.9, 0.2), (0.5, 0.4)]:
        edges = page["paths"][..., 0].quantile(torch.tensor([1 - share, 1 + share]) / 2, 0)
        label = f"{share:.0%} of the forecasts"
        axes.fill_between(years[-24:], *edges, color=BLUE, alpha=alpha, linewidth=0, label=label)
    axes.plot(years[-72:], page["x"][-72:], color="black", linewidth=1, label="measured")
    axes.set(ylabel="sea surface (°C)")
    figure.legend(frameon=False, loc="outside upper center", ncols=3)
    return figure


BY_PAGE = {
    "sequences": [forecast_fan],
    "checking-a-fit": [table_report],
    "README": [ring, penguins],
    "tutorial": [
        tutorial_chain,
        tutorial_wiring,
        tutorial_samples,
        tutorial_rnade,
        tutorial_writer,
    ],
    "learned-prior": [learned_prior],
}
