"""Where fastem meets other libraries' tables and streams, nothing is lost or misread."""

import contextlib
import gc
import pickle
import sqlite3
import threading
from decimal import Decimal

import dask.array as da
import dask.dataframe as dd
import joblib
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest
import sklearn
from distributed import Client
from scipy import sparse, stats

import fastem
from fastem._data import opening
from fastem._models.linear import params as linear_params
from tests.conftest import peak_bytes, unconverged
from tests.reference import assert_close, blobs

X, LABELS = blobs(900, 3, 2, separation=10)
FRAME = pd.DataFrame(X, columns=list("abc"))


def mean_of(rows, weights=None):
    return fastem.GaussianMixture().fit(rows, sample_weight=weights).means_[0]


def cluster():
    return Client(n_workers=1, threads_per_worker=2, processes=False, dashboard_address=None)


class TestDask:
    @pytest.mark.parametrize("scheduler", [contextlib.nullcontext, cluster])
    @pytest.mark.parametrize("how", ["merge", "shuffle"])
    def test_weights_stay_with_rows_that_were_reordered(self, how, scheduler):
        table = FRAME.assign(w=1.0 + 9 * LABELS, key=np.arange(len(X)) % 37)
        keys = dd.from_pandas(pd.DataFrame({"key": range(37)}), npartitions=5)
        with scheduler():
            rows = dd.from_pandas(table, npartitions=5)
            rows = rows.merge(keys, on="key") if how == "merge" else rows.shuffle("key")
            found = mean_of(rows[list("abc")], rows.w)
        assert_close(found, np.average(X, axis=0, weights=table.w), 1e-10)

    def test_results_outlive_their_rows_and_models_their_cluster(self, tmp_path):
        with cluster():
            model = fastem.KMeans(2, random_state=0).fit(da.from_array(X, (300, -1)).persist())
            lazy = model.predict(da.from_array(X[::-1], (200, -1)).persist())
            gc.collect()
            labels = lazy.compute()
        fastem.save(model, tmp_path / "model")
        assert np.array_equal(fastem.load(tmp_path / "model").labels_, labels[::-1])
        assert len(pickle.dumps(model)) < X.nbytes / 2


class TestSources:
    def test_a_generator_stays_on_its_callers_thread(self):
        threads = set()

        def batches():
            for batch in pd.read_sql("select * from rows", connection, chunksize=200):
                threads.add(threading.get_ident())
                yield batch

        with contextlib.closing(sqlite3.connect(":memory:")) as connection:
            FRAME.to_sql("rows", connection, index=False)
            assert_close(mean_of(batches), X.mean(axis=0), 1e-10)
        assert threads == {threading.get_ident()}

    def test_only_a_weighted_pair_has_weights(self):
        with pytest.raises(ValueError, match="Weighted"):
            mean_of(lambda: [(X, LABELS)])
        found = mean_of(lambda: [fastem.Weighted(X, LABELS)])
        assert_close(found, X[LABELS == 1].mean(axis=0), 1e-10)

    @unconverged
    def test_a_model_of_ones_own_gets_each_batch_whole(self):
        seen = []

        class Counter(fastem.em.Model):
            def initialize(self, data, rng):
                return None

            def e_step(self, params, block):
                seen.append(len(block.X))
                return fastem.em.Statistics(objective=1.0)

            def m_step(self, params, statistics):
                return None

        fastem.em.fit(Counter(), lambda: np.split(X, [3, 500]), max_iter=1, tol=0)
        assert seen == [3, 497, 400]

    def test_a_memmap_from_joblib_is_an_array(self):
        rows = np.zeros((2**21 + 1, 4))  # just too large for a memmap to be read into memory
        task = joblib.delayed(lambda X: (type(X), opening.open_source(X, None)))(rows)
        [found] = joblib.Parallel(2)([task])
        assert found == (np.memmap, None)

    @pytest.mark.parametrize("width", [np.int32, np.int64])
    def test_sparse_rows_of_any_index_width(self, width):
        dense = np.c_[np.eye(2)[LABELS] * (9 + abs(X[:, :1]) % 1), np.zeros((len(X), 30))]
        rows = sparse.csr_array(dense)
        rows.indices, rows.indptr = rows.indices.astype(width), rows.indptr.astype(width)
        expected = [dense[k == LABELS].mean(axis=0) for k in range(2)]
        for method in ("fit", "partial_fit"):
            model = getattr(fastem.KMeans(2, random_state=0), method)(rows)
            assert_close(model.cluster_centers_[model.predict(np.array(expected))], expected, 1e-9)

    def test_files_and_queries_work_or_say_what_to_pass(self, tmp_path):
        FRAME.to_parquet(path := tmp_path / "rows.parquet", row_group_size=200)
        assert_close(mean_of(pyarrow.dataset.dataset(path)), X.mean(axis=0), 1e-10)
        for rows, advice in [
            (path, "pyarrow"),
            (str(path), "pyarrow"),
            (pl.scan_parquet(path), "collect"),
            (pd.DataFrame({"vector": X.tolist()}), "numpy.stack"),
            (pl.DataFrame({"vector": X.tolist()}), "numpy.stack"),
        ]:
            with pytest.raises(ValueError, match=advice):
                mean_of(rows)


class TestFrames:
    def test_column_names_that_are_numbers(self):
        years = pd.DataFrame(X, columns=[1, 2, 3])
        model = fastem.GaussianMixture().fit(years)
        with pytest.raises(ValueError, match="olumn"):
            model.score(years[[3, 1, 2]])
        with pytest.raises(ValueError, match="olumn"):
            model.marginal([1])

    def test_masks_survive_in_a_list(self):
        rows = np.ma.masked_greater(X, 3)
        assert_close(mean_of(list(rows)), mean_of(rows.filled(np.nan)), 1e-12)

    @pytest.mark.parametrize(
        "column",
        [
            pd.array([None, *(2**60 + 1 + 10**9 * np.arange(899))], "Int64"),
            pd.array([None, *map(Decimal, range(899))], pd.ArrowDtype(pa.decimal128(12, 2))),
        ],
        ids=["large integers", "decimals"],
    )
    def test_impute_changes_no_observed_cell(self, column):
        table = FRAME.assign(d=column)
        filled = fastem.GaussianMixture().fit(table).impute(table)
        assert filled.notna().all(axis=None)
        pd.testing.assert_frame_equal(filled[1:], table[1:], check_exact=True)

    @pytest.mark.parametrize("dtype", [object, "string", "category"])
    def test_text_is_refused_in_every_kind_of_column(self, dtype):
        with pytest.raises(ValueError, match="'d'"):
            mean_of(FRAME.assign(d=pd.Series(LABELS.astype(str), dtype=dtype)))

    def test_a_converted_model_needs_no_fastem(self):
        with sklearn.config_context(enable_metadata_routing=True):
            model = fastem.KMeans(2).set_fit_request(sample_weight="w").fit(X)
            assert b"fastem" not in pickle.dumps(fastem.to_sklearn(model))


class TestManySourcesWithGaps:
    @unconverged
    def test_memory_is_not_cubic(self):
        rows = np.random.default_rng(0).normal(size=(500, 400))
        rows[0, 0] = np.nan
        assert peak_bytes(fastem.PPCA(399, max_iter=1, tol=0).fit, rows) < 8 * 400**3 / 4

    @pytest.mark.parametrize("noise", ["isotropic", "diagonal"])
    def test_the_route_by_pattern_finds_the_same_optimum(self, noise, monkeypatch):
        rng = np.random.default_rng(0)
        rows = rng.normal(size=(200, 1)) * [3, 2, 1, 2] + rng.normal(size=(200, 4))
        rows[:40, 0] = rows[30:70, 1] = np.nan
        expected = fastem.PPCA(1, noise).fit(rows).score(rows)
        monkeypatch.setattr(linear_params, "_MOST_FEATURE_ENTRIES", 0)
        model = fastem.PPCA(1, noise).fit(rows)
        assert model.score(rows) == pytest.approx(expected, abs=1e-4)
        covariance = model.mixing_ @ model.mixing_.T + np.eye(4) * model.noise_variance_
        normal = stats.multivariate_normal(model.mean_[1:], covariance[1:, 1:])
        assert_close(model.score_samples(rows[:30]), normal.logpdf(rows[:30, 1:]), 1e-10)

    def test_mean_field_has_a_limit(self):
        with pytest.raises(ValueError, match="limit of 1024"):
            fastem.IndependentFactorAnalysis(1025, 2).fit(np.eye(1030))


def test_a_bad_index_in_a_family_is_an_error():
    def log_density(x, k, tables):
        return tables[k, int(x[0])]

    def statistics(x, out):
        out[int(x[0])] = 1

    family = fastem.Family(log_density, statistics, 2, lambda n, means, _: np.log(means + 1e-6))
    model = fastem.FamilyMixture(family, 2, random_state=0).fit(LABELS[:, None])
    with pytest.raises(IndexError, match="out of bounds"):
        model.score_samples([[2]])
    with pytest.raises(IndexError, match="out of bounds"):
        fastem.FamilyMixture(family, 2).fit(np.arange(30)[:, None])
    model.weights_ = np.full(4, 0.25)
    with pytest.raises(ValueError, match="too few components"):
        model.score_samples([[0]])
