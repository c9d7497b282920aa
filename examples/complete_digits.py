"""Complete digits with holes of several shapes, all from one orderless NADE.

``given`` puts the known pixels first, wherever they are. So the mean of every unknown pixel takes
one pass of the network, and completions are plain draws.
"""

import shared
import torch

import pyro_ar as ar

args = shared.options(__doc__)
x, _, test, _ = shared.digits()
module = ar.OrderlessNADEModule(64, hidden=128)
ar.fit(module, x, epochs=1 if args.quick else None, progress=False)

row = torch.arange(64) // 8
column = torch.arange(64) % 8
holes = {
    "the top half": row < 4,
    "the left half": column < 4,
    "the middle": (row >= 2) & (row < 6) & (column >= 2) & (column < 6),
    "scattered pixels": torch.rand(test.shape) < 0.6,  # other ones in each digit
}

shown = 2 if args.quick else 20
panels = {"Digits": test[:shown]}
for name, hole in holes.items():
    evidence = test.masked_fill(hole, torch.nan)
    unknown = evidence.isnan()
    with torch.no_grad():
        mean = module().given(evidence).mean
    wrong = (mean.round() != test)[unknown].float().mean()
    baseline = (x.mean(0).round() != test)[unknown].float().mean()
    print(f"Without {name}: {wrong:.1%} of pixels wrong, against {baseline:.1%} for the mean digit")
    drawn = module().given(evidence[:shown]).sample()
    panels[f"Without {name}: the evidence, the mean and a sample"] = torch.stack(
        [evidence[:shown].nan_to_num(0.2), mean[:shown], drawn]
    )
shared.save_digits(args.output / "complete_digits.png", panels)
