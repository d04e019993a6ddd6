import copy
import io
import json
import os
import pickle
import zipfile

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.base import BaseEstimator

import fastem
from tests.conftest import unconverged
from tests.estimators import CLASSES, make, outputs
from tests.reference import blobs
from tests.saved.coins import COINS

pytestmark = [
    unconverged,
    pytest.mark.quick,
    pytest.mark.filterwarnings("ignore:The best n_components"),
]

X = blobs(200, 3, 2, separation=8)[0]
FRAME = pd.DataFrame(X.astype(np.float32), columns=["$x^2$ \0", "__import__('os')", "naïve\n"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


def without_scratch(model):
    return {name: value for name, value in vars(model).items() if name != "_n_init"}


def assert_same(found, expected):
    if isinstance(expected, tuple) and hasattr(expected, "_fields"):
        assert found._fields == expected._fields
    else:
        assert type(found) is type(expected)
    if isinstance(expected, BaseEstimator | fastem.ConjugatePrior):
        assert_same(*(without_scratch(each) for each in (found, expected)))
    elif isinstance(expected, np.random.RandomState):
        np.testing.assert_equal(found.get_state(legacy=False), expected.get_state(legacy=False))
    elif isinstance(expected, dict):
        assert_same(sorted(found.items()), sorted(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_array_equal(found, expected, strict=True)


def round_trip(model, path, **functions):
    fastem.save(model, path)
    return fastem.load(path, **functions)


@pytest.mark.parametrize("rows", [None, X, FRAME], ids=["unfitted", "array", "frame"])
@pytest.mark.parametrize("name", CLASSES)
def test_the_round_trip_is_exact(name, rows, path):
    model = make(name) if rows is None else make(name).fit(rows)
    found = round_trip(model, path, family=getattr(model, "family", None))
    assert_same(found, model)
    assert os.listdir(path.parent) == [path.name]
    assert b"fastem._" not in pickle.dumps(model)
    if rows is not None:
        assert_same(*([*map(np.asarray, outputs(each, rows).values())] for each in (found, model)))


@pytest.mark.parametrize(
    "model",
    [
        fastem.GaussianMixture(np.int8(2), fixed={"weights"}, init_params=np.arange(200) % 2),
        fastem.GaussianMixture(2, prior=fastem.ConjugatePrior([0, 1, 2.5], scale=np.eye(3))),
        fastem.GaussianMixture(2, random_state=np.random.RandomState(3), max_iter=0),
        fastem.KMeans(2, random_state=np.random.RandomState(np.random.PCG64(1))),
        fastem.KMeans(2).set_output(transform="pandas"),
        fastem.MixtureSelector(range(1, 4), ["full", "tied"]),
    ],
    ids=range(6),
)
def test_any_argument_is_kept(model, path):
    assert_same(round_trip(model.fit(X), path), model)


def test_requests_for_metadata_are_kept(path):
    with sklearn.config_context(enable_metadata_routing=True):
        found = round_trip(fastem.KMeans().set_fit_request(sample_weight="w"), path)
        assert found.get_metadata_routing().fit.requests["sample_weight"] == "w"


def test_code_must_be_given_again(path):
    with pytest.raises(ValueError, match="pass family="):
        round_trip(make("family"), path)
    assert fastem.load(path, family=COINS).family is COINS


def test_a_save_that_fails_leaves_the_old_file(path, monkeypatch):
    model = make("k-means").fit(X)
    fastem.save(model, path)
    odd = copy.copy(model)
    odd.notes = io.StringIO()
    with pytest.raises(TypeError, match="Cannot save notes"):
        fastem.save(odd, path)
    with pytest.raises(TypeError, match="own estimators"):
        fastem.save(type("Mine", (fastem.KMeans,), {})(), path)

    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        fastem.save(make("PPCA"), path)
    assert_same(fastem.load(path), model)
    assert os.listdir(path.parent) == [path.name]


def test_damage_anywhere_is_refused_or_harmless(path):
    model = fastem.KMeans(2).fit(X[:5])
    fastem.save(model, path)
    whole = path.read_bytes()
    for place in range(0, len(whole), 7):
        path.write_bytes(whole[:place])
        with pytest.raises(ValueError, match="truncated"):
            fastem.load(path)
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x11]) + whole[place + 1 :])
        try:
            found = fastem.load(path)
        except ValueError:
            continue
        assert_same(found, model)


def write(path, header, savez=np.savez, **arrays):
    with path.open("wb") as file:
        savez(file, fastem=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)


@pytest.mark.parametrize(
    ("header", "options", "cause"),
    [
        ({"format": 1000}, {}, "newer fastem"),
        ({"format": 1, "model": {"object": ["save", {}]}}, {}, "no class 'save'"),
        ({"format": 1, "model": [1]}, {}, "no estimator"),
        ({"format": 1, "model": {"namedtuple": ["T", ["x=print()"], [1]]}}, {}, "identifiers"),
        ([], {}, "not written by fastem.save"),
        ({"format": 1}, {"code": np.array([print], object)}, "allow_pickle=False"),
        ({"format": 1}, {"savez": np.savez_compressed}, "compressed"),
    ],
)
def test_a_newer_or_foreign_file_is_refused(path, header, options, cause):
    write(path, header, **options)
    with pytest.raises(ValueError, match=cause):
        fastem.load(path)


def test_a_pickle_is_refused(path):
    path.write_bytes(pickle.dumps(make("k-means")))
    with pytest.raises(ValueError, match="not written by"):
        fastem.load(path)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((10**12,), "f8"), ((10**12, 0), "f8"), (10**12, "U0")]
)
def test_a_claim_of_huge_arrays_is_refused(path, shape, dtype):
    header = {"descr": dtype, "fortran_order": False, "shape": tuple(np.ravel(shape).tolist())}
    with zipfile.ZipFile(path, "w") as archive, archive.open("means.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(ValueError, match="cannot hold"):
        fastem.load(path)


def test_a_private_file_stays_private(path):
    path.touch(0o600)
    fastem.save(make("k-means"), path)
    assert path.stat().st_mode & 0o777 == 0o600
