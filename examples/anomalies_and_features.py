"""Find damaged digits and the pixels to blame; then use a NADE's hidden units as features."""

import shared
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import pyro_ar as ar

args = shared.options(__doc__)
x, labels, test, test_labels = shared.digits()
nade = ar.NADEModule(64, hidden=256, direct=False)
ar.fit(nade, x, progress=False)
d = nade.requires_grad_(False)()

flipped = torch.rand(test.shape).argsort(-1) < 3  # three pixels in each digit
damaged = test.where(~flipped, 1 - test)
surprise = -d.log_prob_by_variable(damaged)
scores = torch.cat([-d.log_prob(test), surprise.sum(-1)])
print(
    "Damaged against whole digits, AUC: "
    f"{roc_auc_score(torch.arange(len(scores)) >= len(test), scores):.3f}"
)
blamed = flipped.gather(-1, surprise.argmax(-1, keepdim=True))
print(
    f"The most surprising pixel is a flipped one in {blamed.float().mean():.0%} of the damaged "
    "digits"
)

for name, features in [("raw pixels", lambda x: x), ("hidden units", d.hidden)]:
    search = GridSearchCV(LogisticRegression(max_iter=1000), {"C": [0.01, 0.1, 1]})
    classifier = make_pipeline(StandardScaler(), search).fit(features(x), labels.numpy())
    accuracy = classifier.score(features(test), test_labels.numpy())
    print(f"Linear classifier on {name}: accuracy {accuracy:.3f}")

panels = {
    "Damaged digits": damaged[:16],
    "Flipped pixels": flipped[:16].float(),
    "Each pixel's surprise (black is 6 nats)": surprise[:16] / 6,
}
shared.save_digits(args.output / "anomalies.png", panels)
