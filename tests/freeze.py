"""Add a file to tests/saved, with its scores and hashes: ``python -m tests.freeze KIND ...``.

A kind is one of ``KINDS`` or ``TABLES`` in test_storage.py. No file is ever replaced.
"""

import json
import sys

import torch

import pyro_ar as ar
from pyro_ar._storage.files import FORMAT_VERSION

from .test_storage import CASES, HASHES, KINDS, SAVED, TABLES, sha256


def freeze(kind):
    path = SAVED / f"{FORMAT_VERSION}-{kind}.safetensors"
    if kind in CASES:
        raise FileExistsError(
            f"the file of {kind} stands for what users have stored; add another kind"
        )
    torch.manual_seed(0)
    if kind in KINDS:
        model = KINDS[kind]()
        context = torch.randn(4, 2)
        rows = model(context).sample()
        scores = model(context).log_prob(rows)
        case = {"context": context.tolist(), "rows": rows.tolist(), "scores": scores.tolist()}
    else:
        model, frame = TABLES[kind]()
        rows = frame.dropna().head(4)
        case = {"rows": rows.to_dict("list"), "scores": model.score_samples(rows).tolist()}
    scores_text = json.dumps({kind: case})
    ar.save(model, path)
    scores_path = path.with_name(f"{path.stem}-scores.json")
    scores_path.write_text(scores_text + "\n")
    with HASHES.open("a") as file:
        file.writelines(f"{sha256(new)}  {new.name}\n" for new in (path, scores_path))


if __name__ == "__main__":
    for kind in sys.argv[1:]:
        freeze(kind)
