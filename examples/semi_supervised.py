"""A whole NADE as one node, class -> image, trained by SVI with 93% of the labels missing."""

import pyro
import pyro.distributions as dist
import shared
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

import pyro_ar as ar

shared.options(__doc__)
x, labels, test, test_labels = shared.digits()
labelled, unlabelled, labels = x[:100], x[100:], labels[:100]
one_hot, steps = torch.eye(10), 600

nade = ar.NADEModule(64, hidden=16, context_features=10, direct=False)
nade.initialize(labelled, context=one_hot[labels])


def node(
    name: str, images: Tensor, classes: Tensor | None = None, batch: int | None = None
) -> None:
    with pyro.plate(name, len(images), subsample_size=batch) as rows:
        k = pyro.sample(f"{name} class", dist.Categorical(torch.ones(10)), obs=classes)
        pyro.sample(f"{name} image", ar.register("nade", nade)(one_hot[k]), obs=images[rows])


@pyro.infer.config_enumerate
def model(everything: bool) -> None:
    node("labelled", labelled, labels)
    if everything:
        node("unlabelled", unlabelled, batch=100)


def report(name: str, guesses: Tensor) -> None:
    print(f"Accuracy, {name}: {(guesses == test_labels).float().mean():.3f}")


report(
    "logistic regression on 100 labels",
    torch.tensor(LogisticRegression().fit(labelled, labels).predict(test)),
)
for name, everything, elbo, count in [
    ("100 labels alone", False, pyro.infer.Trace_ELBO, steps // 6 + 1),
    ("100 labels and 1,300 unlabelled digits", True, pyro.infer.TraceEnum_ELBO, steps),
]:
    shared.train(model, lambda _: None, elbo(max_plate_nesting=1), count, 0.01, everything)
    # Bayes's rule with a uniform prior: the class under which the image is most likely.
    report(f"NADE on {name}", nade(one_hot).log_prob(test[:, None]).argmax(-1))
