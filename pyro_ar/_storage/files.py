"""One safetensors file for a model. ``docs/compatibility.md`` describes the format."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from .._models.ensemble import EnsembleModule
from .._models.fvsbn import FVSBNModule
from .._models.module import DensityModule, internals, optional_shapes
from .._models.nade import NADEModule
from .._models.orderless import OrderlessNADEModule
from .._models.rnade import RNADEModule
from .._networks.module import BayesianNetworkModule
from .._sequences import SequenceModule
from .._variables import Binary, Integer, Nominal, Real, Variable
from .._variables.pooled import Pooled
from .._variables.quantised import Quantised
from .upgrade import RETIRED_CLASSES, upgrade

FORMAT_VERSION = 2
KEY = "pyro_ar"
CLASSES = {
    kind.__name__: kind
    for kind in (
        Binary,
        Nominal,
        Real,
        Integer,
        Pooled,
        Quantised,
        FVSBNModule,
        NADEModule,
        RNADEModule,
        OrderlessNADEModule,
        BayesianNetworkModule,
        EnsembleModule,
        SequenceModule,
        *RETIRED_CLASSES,
    )
}
SIZED_BY_DATA = ("slopes", "terms", "term_weights")  # buffers that a new module lacks


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write a module or a fitted ``TableDensity`` to one file. A failure leaves any old file whole.

    Examples:
        >>> module, path = ar.NADEModule(4), tmp_path / "model.safetensors"
        >>> ar.save(module, path)
        >>> torch.equal(ar.load(path)().log_prob(torch.ones(4)), module().log_prob(torch.ones(4)))
        True
    """
    if not isinstance(model, DensityModule) and not _is_table(model):
        raise TypeError(
            f"save takes a pyro_ar module or a TableDensity, found {type(model).__name__}"
        )
    header = {"version": FORMAT_VERSION, "model": _encode(model)}
    module = _module(model)
    header["frozen"] = [name for name, p in module.named_parameters() if not p.requires_grad]
    tensors = {
        name: t.cpu().clone(memory_format=torch.contiguous_format)
        for name, t in module.state_dict().items()
    }
    _restore(header, tensors)  # never replace a good file by one that would not open
    header["checksum"] = _checksum(header, tensors)
    _write(Path(path).resolve(), safetensors.torch.save(tensors, {KEY: json.dumps(header)}))


def load(path: str | os.PathLike[str]) -> Any:
    """Read what ``save`` wrote, onto the CPU, without pickle and into this library's classes.

    Examples:
        >>> ar.save(ar.RNADEModule(2, components=3), tmp_path / "model.safetensors")
        >>> ar.load(tmp_path / "model.safetensors").variables[0]
        Real(components=3, family='gaussian', equal_weights=False)
    """
    if Path(path).is_dir():
        raise ValueError(f"{path} is a folder, expected a file written by pyro_ar.save")
    try:
        with torch.device("cpu"), safetensors.safe_open(path, "pt") as file:
            if KEY not in (file.metadata() or {}):
                raise ValueError("it is a safetensors file, but not one written by pyro_ar.save")
            header = json.loads(file.metadata()[KEY])
            if header["version"] not in range(1, FORMAT_VERSION + 1):
                raise ValueError(
                    f"it has format version {header['version']}, and this release reads up to "
                    f"{FORMAT_VERSION}; a newer file needs a newer pyro_ar"
                )
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        model = _restore(header, tensors)
        if "checksum" in header and header["checksum"] != _checksum(header, tensors):
            raise ValueError("it is damaged: its contents do not match its checksum")
        return model
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"cannot load {path}: it is truncated, or is not a safetensors file ({error})"
        ) from error
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from error
    except (TypeError, LookupError, AttributeError, RuntimeError, OverflowError) as error:
        raise ValueError(f"cannot load {path}: its metadata is damaged ({error!r})") from error


def _write(target: Path, content: bytes) -> None:
    """Write beside the target, and replace it only once all is on disk."""
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    except OSError as error:
        if error.filename is None:
            raise
        raise OSError(error.errno, error.strerror, str(target)) from None  # not the draft's name
    finally:
        draft.unlink(missing_ok=True)


def _checksum(header: dict[str, Any], tensors: dict[str, Tensor]) -> str:
    """The SHA-256 of the rest of the header, and then of each tensor's bytes in order of name."""
    rest = {key: value for key, value in header.items() if key != "checksum"}
    digest = hashlib.sha256(json.dumps(rest).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _restore(header: dict[str, Any], tensors: dict[str, Tensor]) -> Any:
    """Build the model without allocating weights, check it against the tensors, and adopt them."""
    if _claimed(header["model"]) > 2 * sum(tensor.numel() for tensor in tensors.values()):
        raise ValueError("its metadata asks for more than its tensors hold")
    with torch.device("meta"):
        model = _decode(header["model"], header["version"])
    module = _module(model)
    _compare(module, tensors)
    module.load_state_dict(tensors, assign=True)
    for name in header["frozen"]:
        module.state_dict(keep_vars=True)[name].requires_grad_(False)
    return model


def _compare(module: DensityModule, tensors: dict[str, Tensor]) -> None:
    """Require the tensors that a module expects, with their shapes and one float dtype."""
    floats = next((t.dtype for t in tensors.values() if t.is_floating_point()), None)
    wanted = {
        name: (tuple(tensor.shape), floats if tensor.is_floating_point() else tensor.dtype)
        for name, tensor in module.state_dict().items()
    }
    found = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}
    optional = optional_shapes(module)
    for name in found:
        if name in optional:
            wanted[name] = optional[name], floats
        if name.rpartition(".")[2] in SIZED_BY_DATA:  # loading checks their shapes
            wanted[name] = found[name][0], torch.long if name.endswith("terms") else floats
    for name in sorted(wanted.keys() | found.keys()):
        if wanted.get(name) != found.get(name):
            raise ValueError(
                f"the configuration asks for {wanted.get(name)} as the tensor {name!r}, found "
                f"{found.get(name)}"
            )


def _is_table(model: Any) -> bool:
    """Whether it is a ``TableDensity``, without importing pandas, which is optional."""
    return any(kind.__module__ == "pyro_ar._tables.density" for kind in type(model).__mro__)


def _config(model: Any) -> dict[str, Any]:
    if isinstance(model, Variable):
        return model.config()
    return internals(model).config() if isinstance(model, DensityModule) else model._config()


def _module(model: Any) -> DensityModule:
    return model if isinstance(model, DensityModule) else model.module_


def _claimed(data: Any) -> int:
    """The columns and categories in a header, which cost memory even without weights."""
    if isinstance(data, list):
        return sum(map(_claimed, data))
    if not isinstance(data, dict):
        return 0
    counts = (data.get(key) for key in ("features", "variables", "categories", "components"))
    return sum(abs(n) for n in counts if isinstance(n, int)) + _claimed(list(data.values()))


def _encode(value: Any) -> Any:
    """JSON in which every object is tagged, so that no name of the user's can pass for a tag."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    name = "TableDensity" if _is_table(value) else type(value).__name__
    if type(value) in CLASSES.values() or _is_table(value):
        config = _config(value)
        return {"class": name, "config": {key: _encode(item) for key, item in config.items()}}
    if isinstance(value, Mapping):
        return {"dict": [[_encode(key), _encode(item)] for key, item in value.items()]}
    if isinstance(value, tuple):
        return {"tuple": [_encode(item) for item in value]}
    if isinstance(value, Iterable) and not isinstance(value, bytes):
        return [_encode(item) for item in value]
    raise TypeError(f"save knows only this library's own classes and plain values, found a {name}")


def _decode(data: Any, version: int) -> Any:
    if isinstance(data, list):
        return [_decode(item, version) for item in data]
    if not isinstance(data, dict):
        return data
    if "dict" in data:
        return dict(_decode(data["dict"], version))
    if "tuple" in data:
        return tuple(_decode(data["tuple"], version))
    stored = {key: _decode(item, version) for key, item in data["config"].items()}
    name, config = upgrade(version, data["class"], stored)
    if name == "TableDensity":
        from .._tables.density import TableDensity  # pandas is optional

        return TableDensity._restore(**config)
    if name not in CLASSES:
        raise ValueError(f"it names the class {name!r}, which is not one of pyro_ar's")
    return CLASSES[name](**config)
