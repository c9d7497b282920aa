"""``fit`` on two gloo processes, on loopback, against one. This file is also their script."""

import os
import socket
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import pyro_ar as ar


def train(rank):
    torch.manual_seed(0)
    x = torch.cat([torch.randn(203, 1).round(), torch.randint(2, (203, 3))], -1)
    context = x[:, :2] + torch.randn(203, 2)
    x[::7, 2] = torch.nan
    torch.manual_seed(rank)  # so ranks start with different weights and orders
    module = ar.NADEModule(
        [ar.Real(components=2)] + [ar.Binary()] * 3,
        hidden=8,
        context_features=2,
        order=torch.randperm(4),
    )
    result = ar.fit(
        module.double(),
        x,
        context=context,
        weights=torch.arange(203) % 4,
        batch_size=25,
        epochs=60,
        patience=1,
        lr=0.05,
        progress=False,
    )
    return module.state_dict(), result.train_nll, result.validation_nll, result.best_epoch


def train_encoder(rank):
    torch.manual_seed(0)
    x, context = torch.randn(60, 2), torch.randn(60, 3)
    x[::3, 0] = torch.nan
    torch.manual_seed(rank)
    head = ar.RNADEModule(2, hidden=2, components=1, context_features=2)
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2), head)
    ar.fit(model, x, context=context, epochs=2, progress=False)
    return model.state_dict()


def test_two_processes_match_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    subprocess.run(
        [sys.executable, *launch, __file__, str(tmp_path)],
        check=True,
        timeout=200,
        env=os.environ | loopback,
    )
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert_close(first, second, atol=0, rtol=0)
    assert_close(first, train(0), atol=1e-6, rtol=1e-6)
    assert len(first[1]) < 60
    encoders = [torch.load(tmp_path / f"encoder-{rank}.pt") for rank in range(2)]
    assert_close(*encoders, atol=0, rtol=0)


if __name__ == "__main__":
    torch.save(train(int(os.environ["RANK"])), f"{sys.argv[1]}/{os.environ['RANK']}.pt")
    rank = int(os.environ["RANK"])
    torch.save(train_encoder(rank), f"{sys.argv[1]}/encoder-{rank}.pt")
    with pytest.raises(ValueError, match="the same data"):
        ar.fit(ar.FVSBNModule(2), torch.full((10, 2), int(os.environ["RANK"])))
    torch.distributed.barrier()  # or older versions of gloo can hang as they shut down
    torch.distributed.destroy_process_group()
