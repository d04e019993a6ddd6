"""`LatentClassMixture` against dense algebra and published fits, on frames as people hold them."""

import copy
import itertools
from datetime import UTC, date, datetime
from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import optimize, special, stats
from sklearn.metrics import adjusted_rand_score

import fastem
from fastem import LatentClassMixture
from tests.conftest import peak_bytes, unconverged
from tests.estimators import fitted_state
from tests.reference import assert_close

KINDS = {"visits": "poisson"}


def patients(n_rows, gaps=0.1, seed=0):
    rng = np.random.default_rng(seed)
    group = rng.choice(3, n_rows, p=[0.5, 0.3, 0.2])

    def codes(chances):
        return (rng.random((n_rows, 1)) > np.cumsum(chances, 1)[group, :-1]).sum(axis=1)

    frame = pd.DataFrame(
        {
            "town": np.take(["Ayr", "Bath", "Cork", "$x$"], codes(rng.dirichlet([0.7] * 4, 3))),
            "age": rng.normal(np.take([30, 50, 70], group), 6),
            "pain": pd.Categorical.from_codes(
                codes([[0.8, 0.2, 0], [0.2, 0.7, 0.1], [0.1, 0.1, 0.8]]),
                ["none", "mild", "severe", "unused"],
            ),
            "visits": pd.array(rng.poisson(np.take([1, 4, 12], group)), "Int64"),
            "smoker": pd.array(rng.random(n_rows) < np.take([0.1, 0.8, 0.4], group), "boolean"),
        }
    )
    return frame.mask(rng.random(frame.shape) < gaps), group


FRAME, GROUP = patients(900)


def fitted(X=FRAME, size=3, sample_weight=None, **options):
    model = LatentClassMixture(size, **{"columns": KINDS, "random_state": 0} | options)
    return model.fit(X, sample_weight=sample_weight)


def log_joint(model, frame):
    """From the public attributes, a cell at a time."""
    found = np.tile(np.log(model.weights_), (len(frame), 1))
    for name, kind in model.kinds_.items():
        for i, value in enumerate(frame[name]):
            if pd.isna(value):
                continue
            if kind == "gaussian":
                found[i] += stats.norm.logpdf(
                    value, model.means_[name], model.variances_[name] ** 0.5
                )
            elif kind == "poisson":
                found[i] += stats.poisson.logpmf(value, model.rates_[name])
            else:
                found[i] += np.log(model.probabilities_[name].get(value, 1))
    return found


@unconverged
@pytest.mark.parametrize("size", [1, 3, 9])
@pytest.mark.parametrize("n_copies", [1, 150], ids=["compiled", "general"])
def test_scores_and_a_step_are_dense_algebras(size, n_copies):
    rows, weights = FRAME[:600], np.arange(600) % 3
    before = fitted(size=size, tol=0, max_iter=2, refine=False, init_params=np.arange(900) % size)
    joint = log_joint(before, rows)
    assert_close(before.score_samples(rows), special.logsumexp(joint, 1), 1e-12)
    assert_close(before.predict_proba(rows), special.softmax(joint, 1), 1e-12)
    after = copy.deepcopy(before).set_params(warm_start=True, max_iter=1)
    after.fit(pd.concat([rows] * n_copies), sample_weight=np.tile(weights, n_copies))
    assert after.lower_bound_ == pytest.approx(before.score(rows, None, weights), rel=1e-12)
    shares = special.softmax(joint, 1) * weights[:, None]

    def mean(name, values):
        seen = rows[name].notna().to_numpy()
        return (shares * values)[seen].sum(axis=0) / shares[seen].sum(axis=0)

    ages, visits = (rows[[name]].to_numpy(float, na_value=np.nan) for name in ("age", "visits"))
    assert_close(after.weights_, shares.sum(axis=0) / weights.sum(), 1e-12)
    assert_close(after.means_["age"], mean("age", ages), 1e-12)
    assert_close(
        after.variances_["age"], mean("age", (ages - mean("age", ages)) ** 2) + 1e-6, 1e-12
    )
    assert_close(after.rates_["visits"], mean("visits", visits), 1e-12)
    for name, table in after.probabilities_.items():
        for category, found in table.items():
            assert_close(found, mean(name, rows[[name]].isin([category]).to_numpy(float)), 1e-12)


def test_results_come_under_their_own_names():
    model = fitted()
    assert [*model.kinds_.values()] == [
        "categorical",
        "gaussian",
        "categorical",
        "poisson",
        "categorical",
    ]
    assert {name: list(each) for name, each in model.probabilities_.items()} == {
        "town": ["$x$", "Ayr", "Bath", "Cork"],
        "pain": ["none", "mild", "severe"],
        "smoker": [False, True],
    }
    assert_close(np.sort(model.means_["age"]), np.array([30, 50, 70]), 0.02)
    assert adjusted_rand_score(GROUP, model.predict(FRAME)) > 0.8
    assert model.summary().facts["parameters"] == 2 + 3 * (3 + 2 + 2 + 1 + 1)
    assert model.summary().facts["BIC"] == pytest.approx(model.bic(FRAME), abs=0.1)
    assert "pain = severe" in str(model.summary())


def as_objects(frame):
    return frame.astype(object).where(frame.notna(), None)


POLARS = pl.DataFrame(as_objects(FRAME).to_dict("list"))
FORMS = {
    "objects": as_objects(FRAME),
    "objects with NA": FRAME.astype(object),
    "arrow-backed": as_objects(FRAME).convert_dtypes(dtype_backend="pyarrow"),
    "odd index": FRAME.set_axis([7] * 900),
    "polars": POLARS,
    "polars categories": POLARS.cast(
        {"town": pl.Categorical, "pain": pl.Enum(["none", "mild", "severe", "unused"])}
    ),
    "arrow": pa.table(as_objects(FRAME).to_dict("list")),
    "array": FRAME.to_numpy(object),
    "list": as_objects(FRAME).to_numpy().tolist(),
}


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_one_fit_and_comes_back_filled(form):
    X, before, expected = FORMS[form], copy.deepcopy(FORMS[form]), fitted()
    assert_close(expected.score_samples(X), expected.score_samples(FRAME), 1e-13)
    model = fitted(X, columns={3: "poisson"})
    assert model.score(X) == pytest.approx(expected.score(FRAME), abs=1e-4)
    filled = expected.impute(X)
    assert type(filled) is (np.ndarray if form == "list" else type(X))
    assert_close(
        expected.score_samples(filled), expected.score_samples(expected.impute(FRAME)), 1e-13
    )
    assert repr(X) == repr(before)
    drawn = model.sample(50)[0]
    assert type(drawn) is type(filled)
    assert np.isfinite(model.score(drawn))


def test_impute_gives_the_likeliest_category_and_keeps_all_else():
    model = fitted()
    rows = FRAME.assign(town=FRAME["town"].replace("Ayr", "Unseen"))
    (filled, deviations), shares = model.impute(rows, return_std=True), model.predict_proba(rows)
    assert filled.notna().all(axis=None)
    pd.testing.assert_frame_equal(filled.mask(rows.isna()), rows.astype({"visits": float}))
    gaps, table = rows["pain"].isna(), pd.DataFrame(model.probabilities_["pain"])
    assert filled["pain"][gaps].tolist() == (shares[gaps] @ table).idxmax(axis=1).tolist()
    gaps, rates = rows["visits"].isna(), model.rates_["visits"]
    means = shares[gaps] @ rates
    assert filled["visits"][gaps].tolist() == means.round().tolist()
    assert_close(
        deviations["visits"][gaps] ** 2, shares[gaps] @ (rates + rates**2) - means**2, 1e-9
    )


def test_samples_and_draws_follow_the_model():
    model = fitted()
    drawn, labels = model.sample(60_000)
    blank = pd.DataFrame({name: [None] * 30_000 for name in FRAME})
    for rows, shares in [
        (drawn[labels == 1], np.eye(3)[1]),
        (model.impute(blank, draw=True), model.weights_),
    ]:
        for name, table in model.probabilities_.items():
            for category, chances in table.items():
                assert np.mean(rows[name] == category) == pytest.approx(shares @ chances, abs=0.02)
        assert rows["age"].mean() == pytest.approx(shares @ model.means_["age"], abs=0.4)
        assert rows["visits"].mean() == pytest.approx(shares @ model.rates_["visits"], abs=0.15)


def test_an_unseen_category_is_missing_and_no_row_is_impossible():
    model = fitted()
    unseen, missing = (FRAME.assign(town=value, pain="unused") for value in ("Derry", None))
    np.testing.assert_equal(
        model.score_samples(unseen), model.score_samples(missing.assign(pain=None))
    )
    apart = LatentClassMixture(2).fit([["a", "x"]] * 30 + [["b", "y"]] * 30)
    assert apart.score([["a", "x"]]) == pytest.approx(np.log(0.5))
    assert_close(apart.predict_proba([["a", "y"]]), np.full((1, 2), 0.5), 1e-6)


def test_a_category_of_weight_zero_was_not_seen():
    weights = (FRAME["town"] != "Ayr").to_numpy(float)
    assert "Ayr" not in fitted(sample_weight=weights).probabilities_["town"]


def test_hasselblads_death_notices():
    """Hasselblad (1969): the days on which 0 to 9 deaths were announced."""
    days = [162, 267, 271, 185, 111, 61, 27, 8, 3, 1]
    deaths = np.arange(10)[:, None]
    for X, weights in (deaths, days), (deaths.repeat(days, axis=0), None):
        model = fitted(X, 2, weights, columns="poisson")
        assert_close(np.sort(model.rates_[0]), np.array([1.256, 2.663]), 1e-3)
        assert model.score(deaths, None, days) * 1096 == pytest.approx(-1989.946, abs=1e-3)


def test_default_fits_reach_a_general_optimisers_best():
    rng, patterns = np.random.default_rng(0), np.array([*itertools.product([0, 1], repeat=6)])

    def log_chances(x):
        logits = x[3:].reshape(3, 6)
        joint = patterns @ logits.T - np.logaddexp(0, logits).sum(axis=1)
        return special.logsumexp(joint + special.log_softmax(x[:3]), 1)

    counts = rng.multinomial(800, np.exp(log_chances(rng.normal(size=21) * 1.2)))
    runs = (
        optimize.minimize(lambda x: -counts @ log_chances(x), each)
        for each in rng.normal(size=(12, 21))
    )
    best = -min(each.fun for each in runs)
    for seed in range(10):
        model = fitted(patterns, 3, counts, columns="categorical", random_state=seed)
        assert model.score(patterns, None, counts) * 800 > best - 0.5


def test_numbers_alone_are_a_diagonal_gaussian_mixture_at_any_distance():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 2)) + 1e9 * np.eye(2).repeat(300, axis=0)
    expected = fastem.GaussianMixture(2, covariance_type="diag").fit(X)
    assert fitted(X, 2, columns="auto").score(X) == pytest.approx(expected.score(X), abs=1e-7)


@pytest.mark.parametrize("size", [8, 70])
def test_many_classes_and_many_categories_need_no_one_hot_table(size):
    rng = np.random.default_rng(0)
    group = rng.integers(size, size=40_000)
    X = np.where(
        rng.random((40_000, 8)) < 0.9, group[:, None], rng.integers(1000, size=(40_000, 8))
    )
    model = LatentClassMixture(size, "categorical", random_state=0)
    assert peak_bytes(model.fit, X) < X.size * 1000  # which such a table would take, even in bytes
    assert adjusted_rand_score(group, model.predict(X)) > 0.97


@pytest.mark.parametrize(
    "chunks",
    [[FRAME[:2], FRAME[2:500], FRAME[500:]], dd.from_pandas(FRAME, 4), [*POLARS.iter_slices(7)]],
    ids=["batches", "Dask", "polars batches"],
)
def test_chunks_whose_categories_differ(chunks):
    model, expected = fitted(chunks), fitted()
    assert model.kinds_ == expected.kinds_
    assert model.score(chunks) == pytest.approx(expected.score(FRAME), abs=1e-4)
    assert_close(np.asarray(expected.predict_proba(chunks)), expected.predict_proba(FRAME), 1e-12)


def test_partial_fit_takes_up_a_category_that_comes_late():
    frame = patients(12_000, seed=0)[0]
    model = LatentClassMixture(3, KINDS, random_state=0).partial_fit(
        frame[frame["town"] != "Ayr"][:300]
    )
    for start in [*range(0, 12_000, 400)] * 3:
        model.partial_fit(frame[start : start + 400])
    assert model.score(frame) > fitted(frame).score(frame) - 0.005
    assert list(model.probabilities_["town"])[-1] == "Ayr"


def test_it_works_with_the_shared_tools(tmp_path):
    template = LatentClassMixture(3, KINDS, random_state=0)
    selector = fastem.MixtureSelector(range(1, 6), estimator=template).fit(FRAME)
    assert selector.best_params_ == {"n_components": 3}
    classifier = fastem.MixtureClassifier(LatentClassMixture(1, KINDS)).fit(FRAME, GROUP)
    assert classifier.score(FRAME, GROUP) > 0.9
    known = np.where(np.arange(900) % 20, -1, GROUP)
    assert np.mean(template.fit_predict(FRAME, labels=known) == GROUP) > 0.9
    first, _ = fastem.fit_many(template, [FRAME, POLARS[:300]])
    np.testing.assert_equal(fitted_state(first), fitted_state(fitted()))
    for model in selector, classifier:
        fastem.save(model, tmp_path / "model")
        np.testing.assert_equal(
            fastem.load(tmp_path / "model").predict_proba(FRAME), model.predict_proba(FRAME)
        )


def test_the_bootstrap():
    model, n_seen = fitted(size=1), FRAME["smoker"].count()
    chance = model.probabilities_["smoker"][True]
    errors = fastem.bootstrap(model, FRAME, 400).standard_errors
    assert errors["smoker = True"] == pytest.approx(
        np.sqrt(chance * (1 - chance) / n_seen), rel=0.12
    )
    assert fastem.bootstrap_test(fitted(size=2), FRAME, 19).pvalue == 0.05


def test_intervals_and_dates_go_by_their_text(tmp_path):
    frame = pd.DataFrame(
        {("age", 1): pd.cut(FRAME["age"], 3), ("day", 2): pd.to_datetime(GROUP, unit="D")}
    )
    fastem.save(fitted(frame, 2, columns="categorical"), tmp_path / "model")
    model = fastem.load(tmp_path / "model")
    assert list(model.probabilities_["age", 1]) == [*map(str, frame["age", 1].cat.categories)]
    filled = model.impute(frame)
    assert filled.dtypes.equals(frame.dtypes)
    assert filled.notna().all(axis=None)


@pytest.mark.parametrize("n_rows", [1, 2])
@pytest.mark.parametrize(
    "make", [pd.DataFrame, pl.DataFrame, pa.table], ids=["pandas", "polars", "arrow"]
)
@pytest.mark.parametrize(
    "first", [date(2020, 1, 1), datetime(2020, 1, 1, 9), datetime(2020, 1, 1, 9, tzinfo=UTC)]
)
def test_a_date_that_a_batch_lacks_is_imputed_as_a_date(first, make, n_rows):
    usual = first.replace(day=2)
    frame = make({"day": [None, first, *[usual] * 8], "size": np.arange(10.0)})
    batch = frame[:n_rows]
    if make is pd.DataFrame and type(first) is date and n_rows == 1:
        batch = batch.astype({"day": "date32[pyarrow]"})  # a null among objects has no type
    filled = fitted(frame, 1, columns={"day": "categorical"}).impute(batch)
    assert pa.table(filled)["day"].to_pylist() == [usual, first][:n_rows]
    assert pa.table(filled)["day"].type == pa.table(batch)["day"].type


@pytest.mark.parametrize(
    ("changes", "columns", "message"),
    [
        ({"id": [f"p{i % 880}" for i in range(900)]}, KINDS, "'id' has a different value"),
        ({}, "categorical", "'age' has a different value"),
        ({"visits": FRAME["visits"] - 1}, KINDS, "'visits'.* has -1"),
        ({"visits": FRAME["visits"] / 2}, KINDS, r"'visits'.* has \d+\.5"),
        ({}, {"town": "gaussian"}, "'town' holds text"),
        ({}, {"height": "gaussian"}, "'height', which is not a column"),
        ({}, {"age": "normal"}, "'age' must be one of"),
        ({}, ["auto"], "1 kinds, but X has 5"),
        ({"town": None}, KINDS, "'town' of X has no observed value"),
        ({"day": pd.date_range("2020", periods=900)}, KINDS, "'day' holds Datetime"),
        ({"tags": [["a"]] * 900}, {"tags": "categorical"}, "'tags' does not hold categories"),
    ],
)
def test_a_bad_column_is_refused_by_name(changes, columns, message):
    with pytest.raises(ValueError, match=message):
        fitted(FRAME.assign(**changes), columns=columns)


def test_rows_to_score_are_checked_too():
    with pytest.raises(ValueError, match="'visits'"):
        fitted().predict(FRAME.assign(visits=-1))
    codes = np.arange(60).reshape(30, 2) % 3
    with pytest.raises(ValueError, match="Column 0 has the category 0, and also the text '0'"):
        fitted(codes, 1, columns="categorical").score(codes.astype(str))


def test_too_many_categories_are_refused():
    with pytest.raises(ValueError, match="limit of 100,000"):
        fitted(np.arange(300_000)[:, None] // 2, columns="categorical")


@pytest.mark.filterwarnings("ignore:The best n_components")
def test_held_out_rows_choose_a_size():
    template = LatentClassMixture(columns=KINDS, random_state=0)
    selector = fastem.MixtureSelector((1, 3), criterion="heldout", estimator=template).fit(FRAME)
    assert selector.best_params_ == {"n_components": 3}


@pytest.mark.parametrize("kind", [float, Decimal])
def test_leading_nulls_do_not_decide_a_kind(kind):
    frame = pd.DataFrame({"a": pd.Series([None] * 150 + [*map(kind, range(150))], dtype=object)})
    for X in frame, [frame[:150], frame[150:]]:
        assert LatentClassMixture().fit(X).means_["a"] == pytest.approx([74.5])


def test_a_category_is_the_same_in_any_dtype():
    model = fitted(pd.DataFrame({"a": [0.1, 0.1, 0.1, 1]}), 1, columns="categorical")
    for values in np.float32([0.1, 1]), [Decimal("0.10"), Decimal("1.00")]:
        for library in pd, pl:
            found = model.score_samples(library.DataFrame({"a": values}))
            assert_close(found, np.log([0.75, 0.25]), 1e-12)


@pytest.mark.parametrize("fill", [2.5, 3, "unsure"])
@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame({"a": [None, 1]}),
        pd.DataFrame({"a": [None, 1]}, dtype="Int64"),
        pd.DataFrame({"a": pd.Categorical([None, 1])}),
        pl.DataFrame({"a": [None, 1]}),
        pl.DataFrame({"a": [None, 1.0]}),
        pa.table({"a": [None, 1]}),
    ],
)
def test_a_column_widens_to_hold_its_fills(frame, fill):
    model = fitted(pd.DataFrame({"a": [1, fill, fill]}), 1, columns="categorical")
    first, second = np.asarray(model.impute(frame)["a"]).tolist()
    assert (first, float(second)) == (fill, 1)


def test_divergence_is_infinite_where_p_lacks_a_category():
    q, p, other = (
        LatentClassMixture().fit(pd.DataFrame({"a": [*each]})) for each in ("xy", "xyyy", "xz")
    )
    assert fastem.kl_divergence(q, p).value == pytest.approx(np.log(4 / 3) / 2, abs=0.01)
    assert fastem.kl_divergence(q, other).value == np.inf
    with pytest.raises(ValueError, match="'a' has other categories"):
        fastem.bootstrap(q, pd.DataFrame({"a": [*"xyz"]}))


@pytest.mark.parametrize("seed", range(4))
def test_small_batches_come_near_the_whole_fit(seed):
    frame, model = patients(12_000, seed=seed)[0], LatentClassMixture(3, KINDS, random_state=seed)
    for start in range(0, 12_000, 60):
        model.partial_fit(frame[start : start + 60])
    assert model.score(frame) > fitted(frame).score(frame) - 0.02


@pytest.mark.parametrize("seed", range(3))
def test_a_category_of_one_row_does_not_stall_a_large_fit(seed):
    frame = patients(300)[0].sample(150_000, replace=True, random_state=seed, ignore_index=True)
    frame["age"] += np.random.default_rng(seed).normal(size=len(frame))
    frame.loc[77, "town"] = "Derry"
    assert fitted([frame[:70_000], frame[70_000:]], 4, max_iter=150).converged_


@pytest.mark.parametrize("form", [np.column_stack, pd.DataFrame, pl.DataFrame])
def test_a_sample_keeps_categories_that_no_float_holds(form):
    hashes = np.array([1, 2**63 + 5, 2**63 + 6] * 30, np.uint64)
    X = form([hashes] if form is np.column_stack else {"hash": hashes})
    drawn = LatentClassMixture(1, "categorical").fit(X).sample(99, random_state=0)[0]
    assert set(np.asarray(drawn)[:, 0].tolist()) == set(hashes.tolist())
