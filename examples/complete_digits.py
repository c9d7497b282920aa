"""Complete digits from their top half, which is easy, and from their bottom half, which is not.

The top comes first in the order, so its completions are plain draws. The bottom is evidence on
the last variables, and needs weighted particles.
"""

import shared
import torch

import pyro_ar as ar

args = shared.options(__doc__)
x, _, test, _ = shared.digits()
nade = ar.NADEModule(64, hidden=128)
ar.fit(nade, x, epochs=1 if args.quick else None, progress=False)

images = test[: 2 if args.quick else 12]
panels = {"Digits": images}
for half, hidden in [("top", slice(32, 64)), ("bottom", slice(0, 32))]:
    evidence = images.clone()
    evidence[:, hidden] = torch.nan
    p = ar.posterior(nade(), evidence, particles=200 if args.quick else 4000)
    print(f"From the {half} half, effective sample sizes: {p.ess.round().int().tolist()}")
    panels[f"From the {half} half: the evidence, the mean and two samples"] = torch.stack(
        [evidence.nan_to_num(0.2), p.mean, *p.sample((2,))]
    )
shared.save_digits(args.output / "complete_digits.png", panels)
