"""Models in files that hold data and no code.

A file is an uncompressed .npz. Its member `fastem` is UTF-8 JSON with the `format` number and the
`model`. What JSON has no type for is an object with one key, as `_encode` writes it.
"""

import collections
import json
import math
import os
import secrets
import shutil
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.metadata_routing import MetadataRequest

from fastem._estimators.base import Estimator
from fastem._estimators.migrations import FORMAT, Refusal, check_format, migrated
from fastem._estimators.sklearn_private import (
    KMEANS_SCRATCH,
    SETTINGS,
    kmeans_scratch,
    requests_as_data,
    requests_from_data,
)
from fastem._models.families.user import Family
from fastem._models.gaussian.priors import ConjugatePrior
from fastem._typing import Array

_COLLECTIONS = {kind.__name__: kind for kind in (tuple, set, frozenset)}


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write any of fastem's estimators to `path`. A file already there stays until this is whole.

    Functions are not saved: give `load` a `FamilyMixture`'s `family`, or a callable `init`.

    Parameters
    ----------
    model : estimator
        It may be fitted or not.
    path : str or path
        The file to write.
    """
    if not isinstance(model, BaseEstimator) or type(model) not in _classes().values():
        raise TypeError(f"Only fastem's own estimators can be saved, not {type(model)}.")
    arrays: dict[str, Any] = {}
    text = json.dumps({"format": FORMAT, "model": _encode(model, "model", arrays)}, allow_nan=False)
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"{path} is a folder, a pipe or a device. Give the name of a file.")
    # The tempfile module would give the draft permissions of its own, and the file would keep them.
    draft = target.with_name(f".{secrets.token_hex(8)}.draft")
    try:
        with open(draft, "xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            np.savez(file, fastem=np.frombuffer(text.encode(), np.uint8), **arrays)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def load(path: str | os.PathLike[str], **functions: Any) -> Any:
    """The estimator that `save` wrote.

    Parameters
    ----------
    path : str or path
        The file to read.
    **functions : callable or Family
        Any of the estimator's arguments that were code, and so were not saved, as `family=`.
    """
    with open(path, "rb") as file:
        try:
            arrays = _read_arrays(file)
            header = json.loads(arrays["fastem"].tobytes())
            check_format(header["format"])
            model = _decode(header["model"], arrays, functions, header["format"])
            if not isinstance(model, BaseEstimator):
                raise TypeError("There is no estimator in it.")
        except Refusal as error:
            raise ValueError(f"Cannot load {path}. {error}") from None
        except Exception as error:  # NumPy, zipfile and json each have several kinds for damage
            raise ValueError(
                f"{path} is truncated or damaged, or was not written by fastem.save: {error!r}"
            ) from error
    return model


def _classes(base: Any = Estimator) -> dict[str, type]:
    """The only classes that a file may name: our own estimators, and the prior."""
    found: dict[str, type] = {"ConjugatePrior": ConjugatePrior}
    for kind in base.__subclasses__():
        if kind.__module__.partition(".")[0] == "fastem":
            found |= {kind.__name__: kind} | _classes(kind)
    return found


def _encode(value: Any, name: str, arrays: dict[str, Array]) -> Any:
    """`value` for JSON, with its arrays moved to `arrays`. `name` is the attribute it is in."""

    def each(values: Any) -> list[Any]:
        return [_encode(part, name, arrays) for part in values]

    kind = type(value)
    if kind is float and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is list:
        return each(value)
    if kind in _COLLECTIONS.values():
        return {kind.__name__: each(value)}
    if kind is dict:
        return {"dict": each(map(list, value.items()))}
    if kind is range:
        return {"range": [value.start, value.stop, value.step]}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return {"namedtuple": [kind.__name__, value._fields, each(value)]}
    if kind is np.random.RandomState:
        return {"random_state": _encode(value.get_state(legacy=False), name, arrays)}
    if kind is MetadataRequest:
        return {"requests": requests_as_data(value)}
    if isinstance(value, BaseEstimator | ConjugatePrior) and kind in _classes().values():
        state = {
            key: _encode(part, key.lstrip("@+"), arrays) for key, part in _fields(value).items()
        }
        return {"object": [kind.__name__, state]}
    if callable(value) or kind is Family:
        return {"function": name}
    if not hasattr(value, "__array__"):
        raise TypeError(f"Cannot save {name}, which holds a {kind.__name__}.")
    array = np.asarray(value)
    if array.dtype == object:
        return {"objects": [array.shape, each(array.ravel())]}
    arrays[member := f"{len(arrays)}_{name}"] = array
    return {"scalar" if isinstance(value, np.generic) else "array": member}


def _fields(model: Any) -> dict[str, Any]:
    """What is saved of a model: its arguments and its declared attributes, each under its own name.

    scikit-learn's settings get names of ours, and what it keeps for its own use is left out.
    Attributes that a user added are marked as such.
    """
    state = dict(vars(model))
    if not isinstance(model, Estimator):
        return state
    declared = [*model.get_params(deep=False), *model._attribute_names()]
    found = {name: state.pop(name) for name in declared if name in state}
    found |= {f"@{ours}": state.pop(theirs) for ours, theirs in SETTINGS.items() if theirs in state}
    return found | {f"+{name}": state[name] for name in state if name not in KMEANS_SCRATCH}


def _with_fields(kind: type, fields: dict[str, Any], saved_format: int) -> Any:
    """The reverse of `_fields`."""
    found: Any = object.__new__(kind)
    if issubclass(kind, Estimator):
        fields = {
            SETTINGS[name[1:]] if name.startswith("@") else name.removeprefix("+"): value
            for name, value in migrated(fields, saved_format).items()
        }
        if "cluster_centers_" in fields:
            fields = kmeans_scratch(len(fields["cluster_centers_"])) | fields
    vars(found).update(fields)
    return found


def _decode(
    value: Any,
    arrays: dict[str, Array],
    functions: dict[str, Any],
    saved_format: int,
    takes_ranges: bool = True,
) -> Any:
    """Nothing may stand for more than it takes up in the file. So each array is used only once, and
    no range is allowed where it would be read as numbers.
    """

    def inner(part: Any, takes_ranges: bool = takes_ranges) -> Any:
        return _decode(part, arrays, functions, saved_format, takes_ranges)

    if isinstance(value, list):
        return [inner(part) for part in value]
    if not isinstance(value, dict):
        return value
    match list(value.items()):
        case [("array", member)]:
            return arrays.pop(member)
        case [("scalar", member)]:
            return arrays.pop(member)[()]
        case [("float", text)]:
            return float(text)
        case [("objects", [shape, list(parts)])]:
            return np.fromiter(inner(parts), object).reshape(shape)
        case [("dict", list(pairs))]:
            return {inner(key): inner(part) for key, part in pairs}
        case [("range", limits)] if takes_ranges:
            return range(*limits)
        case [("namedtuple", [name, list(fields), list(parts)])]:
            return collections.namedtuple(name, fields)(*inner(parts))
        case [("random_state", state)]:
            return _random_state(inner(state, takes_ranges=False))
        case [("requests", methods)]:
            return requests_from_data(methods)
        case [("object", [name, state])]:
            if name not in _classes():
                raise Refusal(f"This version has no class {name!r}. Upgrade fastem.")
            fitted: Any = getattr(_classes()[name], "_attribute_names", tuple)()
            values = {key: inner(part, key not in fitted) for key, part in state.items()}
            return _with_fields(_classes()[name], values, saved_format)
        case [("function", name)]:
            if name not in functions:
                raise Refusal(f"Its {name} is code, which files do not hold: pass {name}= too.")
            return functions[name]
        case [(kind, list(parts))]:
            return _COLLECTIONS[kind](inner(parts))
    raise ValueError("An entry has no type.")


def _random_state(state: dict[str, Any]) -> np.random.RandomState:
    generators = np.random.MT19937, np.random.PCG64, np.random.PCG64DXSM, np.random.SFC64
    kind = {each.__name__: each for each in (*generators, np.random.Philox)}[state["bit_generator"]]
    # NumPy takes these positions on trust, and reads memory at them.
    if not (0 <= state["state"].get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4):
        raise ValueError("A random state is out of range.")
    rng = np.random.RandomState(kind())
    rng.set_state(state)
    return rng


def _read_arrays(file: Any) -> dict[str, Array]:
    """Sizes are checked against the file's own before anything is allocated."""
    room, arrays = os.fstat(file.fileno()).st_size, {}
    with zipfile.ZipFile(file) as archive:
        if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
            raise ValueError("It is compressed.")
        if sum(member.compress_size for member in archive.infolist()) > room or archive.testzip():
            raise ValueError("A checksum is wrong.")
        for member in archive.infolist():
            with archive.open(member) as stream:
                if np.lib.format.read_magic(stream) != (1, 0):
                    raise ValueError("An array has an unknown header.")
                shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
                room -= math.prod(max(1, length) for length in shape) * max(1, dtype.itemsize)
                if room < 0:
                    raise ValueError(f"It claims an array of shape {shape}, which it cannot hold.")
                stream.seek(0)
                array = np.lib.format.read_array(stream, allow_pickle=False)
                if stream.read(1):
                    raise ValueError("An array is longer than it claims.")
            arrays[member.filename.removesuffix(".npy")] = array
    return arrays
