"""The processes that share one ``fit``: one alone, or several under ``torchrun``."""

import atexit
import importlib
import os

import torch
from torch import Tensor, distributed, nn


class ProcessGroup:
    """Every rank holds the same data and weights, and works on its share of each batch."""

    def __init__(self, module: nn.Module) -> None:
        """Join the other processes, if there are any, and move ``module`` to this one's device."""
        self.rank = 0
        self.size = 1
        if not distributed.is_available():
            return
        if not (distributed.is_initialized() or distributed.is_torchelastic_launched()):
            return
        device = next(module.parameters()).device
        if not distributed.is_initialized():
            _join(device)
        self.rank = distributed.get_rank()
        self.size = distributed.get_world_size()
        serves_cpu = "cpu:" in distributed.get_backend_config()
        self.device = torch.device("cpu") if serves_cpu else device  # of the numbers in `total`
        if serves_cpu and device.type != "cpu":
            self._take_own_device(module, device)

    def _take_own_device(self, module: nn.Module, device: torch.device) -> None:
        """A plain ``module.cuda()`` puts every rank on one GPU. Give each its ``LOCAL_RANK``'s."""
        accelerator = torch.get_device_module(device)
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if self.agree(device.index) and 1 < neighbours <= accelerator.device_count():
            own = torch.device(device.type, int(os.environ["LOCAL_RANK"]))
            accelerator.set_device(own)
            module.to(own)

    def total(self, *values: float) -> list[float]:
        """Each value summed over the ranks."""
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64, device=self.device)
        distributed.all_reduce(tensor)
        return tensor.tolist()

    def agree(self, value: float) -> bool:
        """Whether every rank has this same value."""
        return self.total(float(self.first(value) != value))[0] == 0

    def first(self, value: float) -> float:
        """Rank 0's value."""
        return self.total(value if self.rank == 0 else 0.0)[0]

    def share(self, module: nn.Module) -> None:
        """Give every rank the weights, scales and order of rank 0."""
        if self.size > 1:
            state = {name: tensor.clone() for name, tensor in module.state_dict().items()}
            self.share_tensors(list(state.values()))
            module.load_state_dict(state)

    def share_tensors(self, tensors: list[Tensor]) -> None:
        """Overwrite each rank's tensors with those of rank 0."""
        for tensor in tensors if self.size > 1 else ():
            distributed.broadcast(tensor, 0)

    def parallel(self, loss: nn.Module) -> nn.Module:
        """Make ``backward`` average the gradients over the ranks."""
        if self.size == 1:
            return loss
        return nn.parallel.DistributedDataParallel(loss, find_unused_parameters=True)


def _join(device: torch.device) -> None:
    """Start the default group, and see that its threads end before the interpreter does.

    A thread of gloo's that frees a tensor while Python shuts down aborts the process.
    """
    # DistributedDataParallel would import this later, and its default arguments would then hold
    # the group for good, so that destroying it would leave the threads running.
    importlib.import_module("torch.distributed.nn")
    distributed.init_process_group(_backends(device))
    atexit.register(_leave)


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


def _backends(device: torch.device) -> str:
    """Gloo for the CPU and an accelerator's own backend, since a later fit may use either."""
    backends = {"cpu": "gloo"}
    if torch.cuda.is_available() and distributed.is_nccl_available():
        backends["cuda"] = "nccl"
    elif device.type == "cuda":
        backends["cuda"] = "gloo"
    elif device.type != "cpu":
        backends[device.type] = distributed.Backend.default_device_backend_map[device.type]
    return ",".join(f"{kind}:{backend}" for kind, backend in backends.items())
