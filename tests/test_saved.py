"""What a release saved must open in every later one. Never regenerate the files in `saved/`."""

import pickle
from pathlib import Path

import pytest
from sklearn.base import clone

SAVED = Path(__file__).parent / "saved"


@pytest.mark.parametrize("path", sorted(SAVED.glob("*.pickle")), ids=lambda path: path.name)
def test_old_pickles_score_and_refit(path):
    saved = pickle.loads(path.read_bytes())
    for model, score in zip(saved["models"], saved["scores"], strict=True):
        assert model.score(saved["X"]) == pytest.approx(score, rel=1e-12)
        assert clone(model).fit(saved["X"]).score(saved["X"]) == pytest.approx(score, rel=1e-3)
