"""``fit`` on two gloo processes, on loopback, against one. This file is also their script."""

import gc
import os
import socket
import subprocess
import sys
import weakref
from unittest.mock import Mock, call

import pytest
import torch
from torch.testing import assert_close

import pyro_ar as ar
from pyro_ar._training import process_group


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


@pytest.mark.slow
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
    first, second = (torch.load(tmp_path / f"{rank}.pt", weights_only=True) for rank in range(2))
    assert_close(first, second, atol=0, rtol=0)
    assert_close(first, train(0), atol=1e-6, rtol=1e-6)
    assert len(first[1]) < 60
    encoders = [torch.load(tmp_path / f"encoder-{rank}.pt", weights_only=True) for rank in range(2)]
    assert_close(*encoders, atol=0, rtol=0)


def test_fit_on_a_torch_built_without_distributed(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_available", lambda: False)
    for name in ("is_torchelastic_launched", "is_initialized"):
        monkeypatch.delattr(torch.distributed, name)
    result = ar.fit(ar.FVSBNModule(3), torch.eye(3).repeat(4, 1), epochs=1, progress=False)
    assert result.train_nll[0] < 3


@pytest.mark.parametrize(
    ("device", "gpus", "same_everywhere", "expected"),
    [
        ("cuda:0", 2, True, "cuda:1"),
        ("cuda:0", 2, False, None),  # the user has chosen each rank's GPU
        ("cuda:0", 1, True, None),  # each rank sees only its own
        ("cpu", 2, True, None),
    ],
)
def test_a_rank_takes_its_own_gpu_and_can_also_fit_on_the_cpu(
    monkeypatch, device, gpus, same_everywhere, expected
):
    """As the second of two ranks, with stand-ins for the GPUs and the other rank."""
    distributed = Mock(**{"is_initialized.return_value": False, "get_world_size.return_value": 2})
    distributed.get_backend_config = lambda: distributed.init_process_group.call_args.args[0]
    distributed.all_reduce = lambda tensor: tensor.add_(not same_everywhere)
    monkeypatch.setattr(process_group, "distributed", distributed)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "set_device", Mock())
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    module = Mock(parameters=lambda: iter([Mock(device=torch.device(device))]))
    monkeypatch.setattr(process_group, "atexit", at_exit := Mock())

    process_group.ProcessGroup(module)
    at_exit.register.assert_called_once()
    distributed.init_process_group.assert_called_once_with("cpu:gloo,cuda:nccl")
    moves = [call(torch.device(expected))] if expected else []
    assert module.to.mock_calls == torch.cuda.set_device.mock_calls == moves


if __name__ == "__main__":
    torch.save(train(int(os.environ["RANK"])), f"{sys.argv[1]}/{os.environ['RANK']}.pt")
    rank = int(os.environ["RANK"])
    torch.save(train_encoder(rank), f"{sys.argv[1]}/encoder-{rank}.pt")
    with pytest.raises(ValueError, match="the same data"):
        ar.fit(ar.FVSBNModule(2), torch.full((10, 2), int(os.environ["RANK"])))
    torch.distributed.barrier()  # or older versions of gloo can hang as they shut down
    group = weakref.ref(torch.distributed.group.WORLD)
    torch.distributed.destroy_process_group()
    gc.collect()
    assert group() is None, "its threads live on, and may abort the process as Python shuts down"
