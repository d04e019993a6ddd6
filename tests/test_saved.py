"""What a release saved must open in every later one. Never regenerate the files in `saved/`."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.base import clone

import fastem
from tests.reference import assert_close
from tests.saved.coins import COINS

SAVED = Path(__file__).parent / "saved"


def unpickled(name):
    return pickle.loads((SAVED / f"{name}.pickle").read_bytes())


def as_array(value):
    return np.asarray([value[key] for key in sorted(value)] if isinstance(value, dict) else value)


def public(model):
    return {name for name in vars(model) if not name.startswith("_")}


@pytest.mark.filterwarnings("ignore:The best n_components")
@pytest.mark.parametrize(
    "release", ["0.1.0", "0.2.0", "0.2.1", "0.3.0", "0.4.0", "0.6.0", "0.7.0", "0.8.0"]
)
def test_old_pickles_score_and_refit(release):
    saved = unpickled(release)
    for model, score in zip(saved["models"], saved["scores"], strict=True):
        assert model.score(saved["X"]) == pytest.approx(score, rel=1e-12)
        assert clone(model).fit(saved["X"]).score(saved["X"]) > score - 1e-3 * abs(score)


@pytest.mark.parametrize(
    "path", sorted(SAVED.glob("*.?/*.npz")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def test_old_files_score_and_are_whole(path):
    """Each release's pickle has the same models, with their rows and scores."""
    saved, model = unpickled(path.parent.name), fastem.load(path, family=COINS)
    index = [type(each).__name__ for each in saved["models"]].index(path.stem)
    assert model.score(saved["X"]) == pytest.approx(saved["scores"][index], rel=1e-12)
    assert public(model) >= public(saved["models"][index])


@pytest.mark.parametrize("path", sorted(SAVED.glob("*-stepwise/*.npz")), ids=lambda path: path.stem)
def test_partial_fit_goes_on_as_the_release_that_saved_it_did(path, tmp_path):
    case = unpickled(path.parent.name)[path.stem]
    fastem.save(fastem.load(path), tmp_path / "again")
    for model in (case["model"], fastem.load(path), copy.deepcopy(fastem.load(tmp_path / "again"))):
        for batch in case["batches"]:
            model.partial_fit(batch)
        if path.stem == "PPCA":  # its batches now add exactly, to the rows that it stood for
            rows = np.vstack(case["batches"])
            seen = model.weight_seen_ - len(rows)
            total = seen * fastem.load(path).mean_ + rows.sum(axis=0)
            assert_close(model.mean_, total / model.weight_seen_, 1e-11)
            continue
        for name, expected in case["after"].items():
            found, expected = as_array(getattr(model, name)), as_array(expected)
            assert found.dtype == expected.dtype
            tolerance = 1e-6 if "float32" in path.stem else 1e-11
            assert_close(found.astype(float), expected.astype(float), tolerance)


def test_settings_and_a_users_own_attributes_are_kept():
    model = fastem.load(SAVED / "0.2.1-settings.npz")
    assert model.notes == "fitted to sparse rows"
    assert isinstance(model.transform(np.ones((1, 20))), pd.DataFrame)
    with sklearn.config_context(enable_metadata_routing=True):
        assert model.get_metadata_routing().fit.requests == {"sample_weight": "w"}
