"""A damaged or edited file opens whole or raises `ValueError`, and saving harms nothing."""

import json
import os
import pickle
import stat

import numpy as np
import pytest

import fastem
from tests.conftest import peak_bytes
from tests.reference import blobs

X = blobs(1500, 3, 2)[0]


@pytest.fixture
def path(tmp_path):
    fastem.save(fastem.KMeans(2, random_state=0).fit(X), tmp_path / "model.npz")
    return tmp_path / "model.npz"


def opened(path):
    try:
        return fastem.load(path)
    except ValueError:
        return None


def read_header(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    with np.load(path) as members:
        return json.loads(members["fastem"].tobytes(), parse_constant=refuse), dict(members)


def write_header(path, header, members):
    np.savez(path, **members | {"fastem": np.frombuffer(json.dumps(header).encode(), "u1")})


def test_random_damage(path):
    rng, whole, expected = np.random.default_rng(0), path.read_bytes(), pickle.dumps(opened(path))
    n_refused = 0
    for trial in range(1500):
        data, place = bytearray(whole), rng.integers(len(whole))
        if trial % 3:
            data[place] ^= 1 << rng.integers(8)
        else:
            data[place : place + rng.integers(1, 200)] = rng.bytes(rng.integers(8))
        path.write_bytes(data)
        model = opened(path)
        assert model is None or pickle.dumps(model) == expected
        n_refused += model is None
    assert n_refused > 1000


def test_random_edits_of_the_header(path):
    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list):
                yield from places(node[key])

    huge = {"range": [0, 10**11, 1]}
    values = [None, -1, 10**30, "", [], {}, huge, {"tuple": huge}, {"dict": huge}, {"array": "x"}]
    rng, (original, members) = np.random.default_rng(0), read_header(path)
    for _ in range(300):
        header = json.loads(json.dumps(original))
        spots = list(places(header))
        node, key = spots[rng.integers(len(spots))]
        node[key] = values[rng.integers(len(values))]
        write_header(path, header, members)
        assert peak_bytes(opened, path) < 2**22


def test_the_header_is_strict_json(path):
    model = fastem.GaussianMixture()
    model.notes = [np.inf, -np.inf, np.nan]
    fastem.save(model, path)
    assert read_header(path)[0]["format"] >= 3
    np.testing.assert_equal(fastem.load(path).notes, model.notes)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="there are no named pipes")
def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises((ValueError, OSError), match="pipe"):
        fastem.save(fastem.KMeans(), tmp_path / "pipe")
    assert stat.S_ISFIFO((tmp_path / "pipe").stat().st_mode)
