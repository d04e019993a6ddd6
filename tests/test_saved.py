"""What a release saved must open in every later one. Never regenerate the files in `saved/`."""

import pickle
from pathlib import Path

import pytest
from sklearn.base import clone

import fastem
from tests.saved.coins import COINS

SAVED = Path(__file__).parent / "saved"


@pytest.mark.filterwarnings("ignore:The best n_components")
@pytest.mark.parametrize("path", sorted(SAVED.glob("*.pickle")), ids=lambda path: path.name)
def test_old_pickles_score_and_refit(path):
    saved = pickle.loads(path.read_bytes())
    for model, score in zip(saved["models"], saved["scores"], strict=True):
        assert model.score(saved["X"]) == pytest.approx(score, rel=1e-12)
        assert clone(model).fit(saved["X"]).score(saved["X"]) == pytest.approx(score, rel=1e-3)


@pytest.mark.parametrize("path", sorted(SAVED.glob("*/*.npz")), ids=lambda path: path.stem)
def test_old_files_score_and_are_whole(path):
    """Each release's pickle has the same models, with their rows and scores."""
    saved = pickle.loads((SAVED / f"{path.parent.name}.pickle").read_bytes())
    model = fastem.load(path, family=COINS)
    index = [type(each).__name__ for each in saved["models"]].index(path.stem)
    assert model.score(saved["X"]) == pytest.approx(saved["scores"][index], rel=1e-12)
    assert vars(model).keys() >= vars(saved["models"][index]).keys()
