"""Every source of rows gives the result of the same rows in memory."""

import dataclasses
import os
import pickle
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import zarr
from sklearn.base import clone
from sklearn.metrics import adjusted_rand_score

import fastem
from fastem._data import opening, sources
from fastem._policy import POLICY
from tests.conftest import peak_bytes, unconverged
from tests.estimators import TABLE, fitted_state, having, make
from tests.hand_written import Students, bernoulli
from tests.reference import SHAPES, assert_close, blobs, explicit_start, with_missing

pytestmark = unconverged

X, LABELS = blobs(3000, 4, 3, separation=5)
ORDER = np.argsort(X[:, 0])
X, LABELS = X[ORDER] + 100, LABELS[ORDER]
WEIGHTS = np.where(np.arange(3000) // 500 == 1, 0, np.arange(3000) % 4 / 2)
SIZES = (0, 1, 499, 0, 500, 1300, 700, 0)
CUTS = np.cumsum(SIZES[:-1])
STEPS = {"tol": 0, "max_iter": 6, "random_state": 0}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(sources, "_SLICE_SIZE", 2000)
    monkeypatch.setattr(sources, "_LEAST_SIZE", 2000)
    monkeypatch.setattr(opening, "_LEAST_MEMMAP_BYTES", 0)


def memmap(rows, weights, folder):
    np.save(folder / "X.npy", np.asfortranarray(rows))
    return np.load(folder / "X.npy", mmap_mode="r"), weights


def hdf5(rows, weights, folder):
    file = h5py.File(folder / "X.h5", "w")
    file["X"] = rows
    return file["X"], None if weights is None else file.create_dataset("w", data=weights)


def one_buffer(rows, weights, folder):
    def batches():
        buffer = np.empty_like(rows[:100])
        for start in range(0, len(rows), 100):
            buffer[:] = rows[start : start + 100]
            yield buffer

    return batches, weights


def pairs(rows, weights, folder):
    parts = np.split(rows, CUTS)
    return parts if weights is None else [
        *map(fastem.Weighted, parts, np.split(weights, CUTS))
    ], None


def dask_frame(rows, weights, folder):
    frame = pd.DataFrame(rows).assign(w=1 if weights is None else weights)
    frame = dd.from_pandas(pd.concat([frame, frame.assign(w=-1)], ignore_index=True), npartitions=7)
    frame = frame[frame.w >= 0]  # so that lengths are unknown, and some are zero
    return frame.drop(columns="w"), None if weights is None else frame.w


SOURCES = {
    "memmap": memmap,
    "HDF5": hdf5,
    "Zarr": lambda rows, weights, folder: (zarr.array(rows, chunks=(170, 2)), weights),
    "one buffer": one_buffer,
    "pairs": pairs,
    "Dask array": lambda rows, weights, folder: (da.from_array(rows, chunks=(SIZES, 3)), weights),
    "Dask frame": dask_frame,
}

# Log odds near 0 and 1 would magnify the rounding of their sums a millionfold.
COIN = dataclasses.replace(
    bernoulli,
    m_step=lambda counts, means, old: bernoulli.m_step(counts, means.clip(0.01, 0.99), old),
)

MODELS = {
    **{name: make(name, init_params=LABELS, **STEPS) for name in TABLE},
    **{shape: fastem.GaussianMixture(**explicit_start(X, 3, shape), **STEPS) for shape in SHAPES},
    "means": make("full", means_init=X[::1000], **STEPS),
    "default start": make("full", **STEPS),
    "k-means": make("k-means", 4, init=np.r_[X[::1000], X[:1] + 50], tol=0),
    "family": make("family", family=COIN, init_params=LABELS, **STEPS),
}


def flat(value):
    if isinstance(value, dict | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return np.concatenate([[0], *map(flat, parts)])
    if value is None or isinstance(value, str):
        value = list(str(value).encode())
    return np.ravel(np.asarray(value, float))


def check_same(name, source, rows, weights, folder):
    rows = rows > 100 if name == "family" else rows
    expected = clone(MODELS[name]).fit(rows, sample_weight=weights)
    data, given = SOURCES[source](rows, weights, folder)
    found = clone(MODELS[name]).fit(data, sample_weight=given)
    for attribute, value in fitted_state(expected).items():
        if attribute not in ("best_estimator_", "best_params_", "results_"):
            assert_close(flat(getattr(found, attribute)), flat(value), 1e-10)
    assert found.score(data, sample_weight=given) == pytest.approx(
        expected.score(rows, sample_weight=weights), rel=1e-10
    )
    for method in ("predict", "predict_proba", "score_samples", "transform"):
        if hasattr(found, method):
            result = getattr(found, method)(data)
            assert isinstance(result, da.Array) == source.startswith("Dask")
            assert_close(np.asarray(result), getattr(expected, method)(rows), 1e-9)
            assert result.dtype == getattr(expected, method)(rows).dtype


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("source", ["memmap", "pairs", "Dask array"])
def test_every_model(name, source, tmp_path):
    check_same(name, source, X, WEIGHTS, tmp_path)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
def test_every_source(source, weights, tmp_path):
    check_same("MAP", source, X, weights, tmp_path)


@pytest.mark.parametrize("name", [*having("NaN"), "means", "default start"])
def test_missing_values(name, tmp_path):
    rows = with_missing(X, 0.1)
    rows[:1000, 2], rows[2300:] = np.nan, X[2300:]
    rows[0] = np.nan
    check_same(name, "pairs", rows, WEIGHTS + (np.arange(3000) == 0), tmp_path)


@pytest.mark.parametrize("source", SOURCES)
def test_a_users_own_model(source, tmp_path):
    model = Students(3)
    options = STEPS | {"start": fastem.em.fit(model, X, max_iter=0, random_state=0).params}
    expected = fastem.em.fit(model, X, WEIGHTS, **options)
    found = fastem.em.fit(model, *SOURCES[source](X, WEIGHTS, tmp_path), **options)
    assert_close(found.bounds, expected.bounds, 1e-10)


def test_float32_stays_so_unless_a_chunk_is_wider():
    parts = np.split((X - 100).astype(np.float32), CUTS)
    model = fastem.GaussianMixture(3, random_state=0)
    assert model.fit(parts).means_.dtype == model.score_samples(parts).dtype == np.float32
    assert model.fit([*parts, X[:5].astype(int) - 100]).means_.dtype == np.float64


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "model", [fastem.GaussianMixture(8), fastem.KMeans(8), fastem.MixtureOfPPCA(8)], ids=repr
)
def test_a_sorted_source_is_sampled_all_over(model, weighted, monkeypatch):
    monkeypatch.setitem(vars(POLICY), "chunked_sample_rows", 1000)
    rows, labels = blobs(20_000, 6, 8, separation=30)
    rows, labels = rows[np.argsort(labels)], np.sort(labels)
    parts, weights = np.split(rows, 40), 1 + labels if weighted else None
    found = clone(model).set_params(random_state=0).fit(parts, sample_weight=weights).predict(parts)
    assert adjusted_rand_score(labels, found) > 0.99


@pytest.mark.parametrize(
    "wrap",
    [
        list,
        lambda parts: da.concatenate(
            [da.from_delayed(dask.delayed(part), (len(part), 4), float) for part in parts]
        ),
    ],
    ids=["batches", "Dask"],
)
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(lambda part: part * np.inf, "infinity"), (lambda part: part[:, :3], "3 features")],
)
@pytest.mark.parametrize("name", ["full", "PPCA", "k-means"])
def test_a_bad_chunk_is_named_and_changes_nothing(name, spoil, cause, wrap):
    model, parts = clone(MODELS[name]).fit(X), np.split(X, 6)
    before, parts[4] = fitted_state(model), spoil(parts[4])
    for method in (model.fit, model.score):
        with pytest.raises(ValueError, match=f"chunk 4, from row 2000.*{cause}"):
            method(wrap(parts))
    np.testing.assert_equal(fitted_state(model), before)


def test_columns_keep_their_names_and_order():
    frames = [pd.DataFrame(part, columns=list("abcd")) for part in np.split(X, 3)]
    model = fastem.PPCA(2).fit([pa.RecordBatch.from_pandas(frame) for frame in frames])
    assert model.feature_names_in_.tolist() == list("abcd")
    assert_close(model.transform(frames), model.transform(pd.concat(frames)), 1e-12)
    with pytest.raises(ValueError, match=r"chunk 2.*columns"):
        model.fit([*frames[:2], frames[2][list("dcba")]])
    with pytest.raises(ValueError, match="same order"):
        model.transform(dd.from_pandas(frames[0][list("dcba")]))
    with pytest.raises(ValueError, match="Column 'c' of X has no observed"):
        model.fit([frame.assign(c=np.nan) for frame in frames])


def test_a_source_that_can_be_read_only_once_is_refused():
    with pytest.raises(TypeError, match="partial_fit"):
        fastem.GaussianMixture().fit(part for part in np.split(X, 3))
    once = iter(np.split(X, 30))
    with pytest.raises(ValueError, match="partial_fit"):
        fastem.GaussianMixture().fit(lambda: once)


def test_the_next_slice_is_read_while_this_one_is_computed(tmp_path, monkeypatch):
    asked, read = [threading.Event() for _ in range(6)], h5py.Dataset.__getitem__

    def spy(rows, key):
        asked[(key.start or 0) // 500].set()
        return read(rows, key)

    class Waiting(Students):
        def e_step(self, params, block):
            number = int(np.searchsorted(X[:, 0], block.X[0, 0])) // 500
            assert asked[min(number + 1, 5)].wait(20)
            return super().e_step(params, block)

    def forget(step):
        for event in asked:
            event.clear()

    monkeypatch.setattr(sources, "_SLICE_SIZE", X[:500].size)
    monkeypatch.setattr(h5py.Dataset, "__getitem__", spy)
    with h5py.File(tmp_path / "X.h5", "w") as file:
        rows = file.create_dataset("X", data=X)
        assert len(fastem.em.fit(Waiting(3), rows, callback=forget, **STEPS).bounds) == 6


def test_a_memmap_is_not_copied(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_SLICE_SIZE", 2**18)
    monkeypatch.setitem(vars(POLICY), "chunked_sample_rows", 5000)
    rows = memmap(np.tile(X, (500, 1)), None, tmp_path)[0]
    model = fastem.GaussianMixture(3, max_iter=2, random_state=0)
    assert peak_bytes(model.fit, rows) < rows.nbytes / 8
    assert peak_bytes(model.bic, rows) < rows.nbytes / 8


@pytest.mark.parametrize("name", ["default start", "variational", "subspaces", "family"])
def test_a_fit_resumes_from_a_callbacks_copy(name):
    seen, rows = [], X > 100 if name == "family" else X
    model = clone(MODELS[name]).set_params(n_init=2)
    model.fit(rows, callback=lambda twin: seen.append(twin) or twin.n_iter_ == 3)
    assert [twin.n_iter_ for twin in seen] == [1, 2, 3]
    assert seen[0].score(rows) != seen[2].score(rows) == model.score(rows)
    resumed = seen[0].set_params(warm_start=True, max_iter=2).fit(rows)
    assert resumed.score(rows) == pytest.approx(model.score(rows), rel=1e-12)


def test_the_manuals_recipe_survives_being_killed(tmp_path):
    page = (Path(__file__).parent.parent / "docs" / "large-data.md").read_text("utf-8")
    recipe = page.split("## Resuming")[1].split("```python\n")[1].split("```")[0]
    np.save(tmp_path / "rows.npy", blobs(4000, 3, 8)[0])
    preamble = """
        import os, time, numpy as np, fastem
        X, replace = np.load("rows.npy"), os.replace
        os.replace = lambda *paths: (replace(*paths), time.sleep(float(os.environ["PAUSE"])))
    """
    (tmp_path / "fit.py").write_text(textwrap.dedent(preamble) + recipe, "utf-8")
    checkpoint, command = tmp_path / "checkpoint.npz", [sys.executable, "fit.py"]

    def finish():
        subprocess.run(command, cwd=tmp_path, env=os.environ | {"PAUSE": "0"}, check=True)
        return fastem.load(checkpoint)

    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"PAUSE": "0.2"}) as process:
        while not checkpoint.exists():
            assert process.poll() is None
            time.sleep(0.05)
        time.sleep(0.5)
        process.kill()
    n_done, resumed = fastem.load(checkpoint).n_iter_, finish()
    checkpoint.unlink()
    whole = finish()
    assert 0 < n_done == whole.n_iter_ - resumed.n_iter_ < whole.n_iter_
    assert_close(resumed.means_, whole.means_, 1e-10)


def test_scoring_reads_a_source_only_once():
    rows = blobs(500, 3, 2)[0]
    model, batches = fastem.GaussianMixture(2).fit(rows), iter(np.split(rows, 10))
    np.testing.assert_array_equal(model.predict(lambda: batches), model.predict(rows))


def test_lazy_labels_can_be_pickled():
    rows = blobs(500, 3, 2)[0]
    model = pickle.loads(pickle.dumps(fastem.KMeans(2).fit(da.from_array(rows, 100))))
    np.testing.assert_array_equal(model.labels_.compute(), model.predict(rows))


@pytest.mark.parametrize("name", ["k-means", "soft k-means", "default start"])
def test_ctrl_c_in_any_reading_after_the_start_keeps_the_work_and_reads_no_more(name):
    readings, last = [], None

    def batches():
        readings.append(None)
        if last is not None and len(readings) >= last:
            raise KeyboardInterrupt
        return np.split(X, 3)

    expected = clone(MODELS[name]).fit(batches).score(X)
    last = len(readings)
    readings.clear()
    with pytest.raises(fastem.em.Interrupted) as caught:
        clone(MODELS[name]).fit(batches)
    assert caught.value.estimator.score(X) == pytest.approx(expected, rel=1e-3)
    assert len(readings) == last
