"""Saving and loading: one .npz file of arrays, with a JSON header that says how they fit together."""

import io
import json
import os
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from probdr._core.kernel import float_dtype
from probdr._core.pytree import Struct, is_traced
from probdr._core.status import DataWarning, Info, warn
from probdr._data.groups import Groups
from probdr._data.moments import Moments
from probdr._data.names import Names
from probdr._data.observations import Observations
from probdr._inference.diagnostics import Diagnostics, Transitions
from probdr._inference.posterior import Posterior
from probdr._models.base import Fit, Model
from probdr._models.linear.projection.maps import RandomMap

FORMAT_VERSION = 1

_SAVED = (Model, Fit, Posterior, Moments)
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    KeyError,
    TypeError,
    ValueError,
    NotImplementedError,
    RuntimeError,
)


def save(path: str | os.PathLike[str], obj: Model | Fit | Posterior | Moments) -> None:
    """Write `obj` to exactly `path`. The file is replaced whole or not at all, and holds no pickle.

    >>> import pathlib, tempfile, probdr
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     probdr.save(pathlib.Path(folder, "model.npz"), probdr.PCA(2, whiten=True))
    ...     probdr.load(pathlib.Path(folder, "model.npz"))
    PCA(n_components=2, whiten=True)
    """
    if not isinstance(obj, _SAVED):
        raise TypeError(f"save(path, obj) takes a Model, Fit, Posterior or Moments, not {type(obj).__name__}.")
    if is_traced(obj):
        raise TypeError("save needs concrete values. Call it outside jit, vmap and grad.")
    arrays: dict[str, Any] = {}
    header = {"format": "probdr", "version": FORMAT_VERSION, "object": _encode(obj, "object", arrays)}
    target = Path(path).expanduser().resolve()
    if target.is_dir() or os.path.basename(path) in ("", "."):
        raise IsADirectoryError(f"Cannot save {path}: it names a folder. Add the name of a file, such as fit.npz.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {path}: its folder does not exist.")
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            np.savez(file, header=np.array(json.dumps(header)), **arrays)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def load(path: str | os.PathLike[str]) -> Any:
    """Read what `save` wrote, in the working precision. A damaged, foreign or newer file raises `ValueError`."""
    with Path(path).expanduser().open("rb") as file:
        try:
            header, arrays = _read_archive(file)
            version = header["version"]
            obj = _decode(header["object"], arrays) if version <= FORMAT_VERSION else None
        except (*_DAMAGE, OSError) as error:
            raise ValueError(f"{path} is damaged, or is not a probdr file ({error}).") from error
    if obj is None:
        raise ValueError(f"{path} has format version {version}, newer than this probdr's {FORMAT_VERSION}. Upgrade it.")
    results = [] if isinstance(obj, Model) else [array for name, array in arrays.items() if ".model." not in name]
    if float_dtype() != np.float64 and any(array.dtype == np.float64 for array in results):
        warn(
            f"{path} holds float64, which was rounded to float32. To keep it, call "
            "jax.config.update('jax_enable_x64', True) first.",
            DataWarning,
        )
    return obj


def _read_archive(file: Any) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    with zipfile.ZipFile(file) as archive:
        if "header.npy" not in archive.namelist():
            raise ValueError("it has no header")
        header = json.loads(str(_read_array(archive.read("header.npy"))))
        if header["format"] != "probdr":
            raise ValueError(f"its format is {header['format']!r}")
        names = [name for name in archive.namelist() if name != "header.npy"]
        return header, {name.removesuffix(".npy"): _read_array(archive.read(name)) for name in names}


def _read_array(content: bytes) -> np.ndarray:
    """A view of the bytes that are there. NumPy's own reader would first allocate whatever their header claims."""
    stream = io.BytesIO(content)
    if np.lib.format.read_magic(stream) != (1, 0):
        raise ValueError("an array is not in the format that probdr writes")
    shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(stream)
    return np.frombuffer(content, dtype, offset=stream.tell()).reshape(shape, order="F" if is_fortran else "C")


def _classes() -> dict[str, type[Struct]]:
    """The only classes that a file may name."""
    found: list[type[Struct]] = [*_SAVED, Info, Diagnostics, Groups, RandomMap, Observations, Transitions]
    for cls in found:
        found += [child for child in cls.__subclasses__() if child.__module__.startswith("probdr.")]
    return {cls.__name__: cls for cls in found}


def _encode(value: Any, name: str, arrays: dict[str, Any]) -> Any:
    if isinstance(value, Struct):
        if _classes().get(type(value).__name__) is not type(value):
            raise TypeError(f"{type(value).__name__} is not one of probdr's own classes, so it could not be loaded.")
        fields = {field: _encode(part, f"{name}.{field}", arrays) for field, part in vars(value).items()}
        return {"class": type(value).__name__, "fields": fields}
    if isinstance(value, Names):
        return {"names": list(value)}
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        arrays[name] = np.asarray(value)
        return {"array": name, "shape": value.shape, "dtype": str(arrays[name].dtype)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise TypeError(f"Cannot save {name}, which is a {type(value).__name__}.")


def _decode(node: Any, arrays: dict[str, np.ndarray]) -> Any:
    if not isinstance(node, dict):
        return node
    if "names" in node:
        return Names(node["names"])
    if "array" in node:
        array = arrays[node["array"]]
        if [list(array.shape), str(array.dtype)] != [node["shape"], node["dtype"]]:
            raise ValueError(f"{node['array']} does not match the header")
        return jnp.asarray(array, float_dtype() if array.dtype.kind == "f" else None)
    return _classes()[node["class"]](**{field: _decode(part, arrays) for field, part in node["fields"].items()})
