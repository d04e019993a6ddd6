"""How good default fits are: the likelihood reached, the true groups found, and the time taken.

    python -m peer_benchmarks.answers [--data FOLDER] [--vary name=value ...] [--only TEXT ...]

Real tables are scikit-learn's own, and any .npz (with `X`, and perhaps `y`) or .csv.gz in FOLDER.
There a fit is *level* if its likelihood is within `LEVEL` of the best of ten from scikit-learn's
starts, each run to convergence, leaving out those that collapsed. Dirty tables are made here, and
a fit is *right* if it finds their groups. `--vary` repeats it all with one of `POLICY`'s constants
changed, which shows what that constant buys.
"""

import argparse
import ast
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import joblib
import numpy as np
import pandas as pd
from scipy import stats
from sklearn import cluster, datasets
from sklearn.metrics import adjusted_rand_score

import fastem
from fastem._policy import POLICY

LEVEL = 1e-3  # nats a row
RIGHT = 0.9  # of the adjusted Rand index that the true groups lead to
MOST_ROWS = 100_000


class Case(NamedTuple):
    name: str
    X: np.ndarray
    size: int
    shape: str = "full"
    groups: np.ndarray | None = None  # −1 for a row that is in none
    is_real: bool = False

    def fit(self, **options: Any) -> fastem.GaussianMixture:
        return fastem.GaussianMixture(self.size, covariance_type=self.shape, **options).fit(self.X)

    def agreement(self, model: fastem.GaussianMixture) -> float:
        """Small groups count as much as large ones."""
        assert self.groups is not None
        members = (np.flatnonzero(self.groups == k) for k in range(self.groups.max() + 1))
        rows = np.concatenate([np.resize(each, 500) for each in members if len(each)])
        return adjusted_rand_score(self.groups[rows], model.predict(self.X[rows]))


def real_tables(folder: Path | None) -> Iterator[tuple[str, np.ndarray, np.ndarray | None]]:
    for name in ("iris", "wine", "breast_cancer"):
        X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        yield name, X, y
    for path in sorted(folder.iterdir()) if folder else ():
        name = path.name.partition(".")[0]
        if path.suffix == ".npz":
            arrays = np.load(path)
            yield name, arrays["X"], arrays.get("y")
        elif path.name.endswith(".csv.gz") and name not in ("iris", "wine"):
            frame = pd.read_csv(path).select_dtypes("number")
            yield name, frame.loc[:, frame.nunique() > 12].to_numpy(), None


def real_cases(folder: Path | None) -> Iterator[Case]:
    for name, X, y in real_tables(folder):
        kept = np.flatnonzero(~np.isnan(X).any(axis=1))[:: 1 + len(X) // (MOST_ROWS + 1)]
        X, y = X[kept].astype(float), None if y is None else pd.factorize(y[kept])[0]
        if not X.size:
            continue
        n_groups = 0 if y is None else y.max() + 1
        if n_groups > 10:  # many plain clusters, which must all be found
            yield Case(name, X, n_groups, "full", y, True)
            continue
        for size in (2, 3, 5) if len(X) < 1000 else (5, 10, 20):
            for shape in ("full", "diag", "tied")[: 2 + (size in (3, 10))]:
                yield Case(name, X, size, shape, y if size == n_groups else None, True)


def dirty_cases(seed: int) -> Iterator[Case]:
    rng = np.random.default_rng(seed)
    for n_rows, n_features, size in ((300, 2, 3), (600, 5, 4), (3000, 12, 5), (50_000, 4, 8)):
        y = rng.choice(size, n_rows, p=rng.dirichlet([6] * size))
        centres = rng.normal(size=(size, n_features))
        distances = np.linalg.norm(centres[:, None] - centres, axis=2)
        X = 7 / distances[distances > 0].min() * centres[y] + rng.normal(size=(n_rows, n_features))
        for name, spoil in SPOILERS.items():
            rows, groups, n_more = spoil(X, y, rng)
            yield Case(f"{name} {X.shape}", rows, size + n_more, "full", groups)


def _with_rows(X: np.ndarray, y: np.ndarray, rows: Any, group: int) -> Any:
    return np.vstack([X, rows]), np.r_[y, np.full(len(rows), group)], 1


def _turned(X: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return X @ stats.ortho_group.rvs(X.shape[1], random_state=rng)


def _rare(X: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> Any:
    outward = X[y == 0].mean(axis=0) - X.mean(axis=0)
    centre = X[y == 0].mean(axis=0) + 7 * outward / np.linalg.norm(outward)
    n_rows = max(len(X) // 500, 4 * X.shape[1])
    return _with_rows(X, y, rng.normal(centre, size=(n_rows, X.shape[1])), y.max() + 1)


SPOILERS: dict[str, Callable[..., Any]] = {
    "clean": lambda X, y, rng: (X, y, 0),
    "sentinel": lambda X, y, rng: _with_rows(X, y, [np.r_[9999, X[0, 1:]]], -1),
    "fill value": lambda X, y, rng: _with_rows(X, y, np.full((5, X.shape[1]), 1e20), -1),
    "point mass": lambda X, y, rng: _with_rows(X, y, X.min(axis=0) + 0 * X[::5], y.max() + 1),
    "rounded": lambda X, y, rng: ((X / 1.5).round(), y, 0),
    "flag": lambda X, y, rng: (np.c_[X, rng.random(len(X)) < 0.3], y, 0),
    "noise columns": lambda X, y, rng: (np.c_[X, 100 * rng.normal(size=(len(X), 6))], y, 0),
    "slanted": lambda X, y, rng: (
        _turned(_turned(X, rng) * np.geomspace(1, 50, X.shape[1]), rng),
        y,
        0,
    ),
    "parallel": lambda X, y, rng: (
        _turned(np.c_[rng.normal(8 * y), 40 * rng.normal(size=(len(X), 2))], rng),
        y,
        0,
    ),
    "unequal": lambda X, y, rng: (X + (y == 0)[:, None] * 3 * rng.normal(size=X.shape), y, 0),
    "rare": _rare,
}


def has_collapsed(model: fastem.GaussianMixture, X: np.ndarray) -> bool:
    """Whether a component has too few rows, or is narrower than the rounding or ten floors."""
    steps = np.array([np.diff(np.unique(column)).min() for column in X.T])
    least = np.maximum(steps**2 / 12, 1e-5 * min(1, X.var(axis=0).min()))
    if model.covariance_type == "diag":
        margins = model.covariances_ - least
    else:
        margins = np.linalg.eigvalsh(model.covariances_ - np.diag(least))
    n_spanned = X.shape[1] if model.covariance_type == "full" else 1
    return bool(margins.min() < 0 or model.weights_.min() * len(X) < n_spanned + 0.5)


def target(case: Case) -> float:
    """For a real table the likelihood to reach, and for a dirty one the agreement."""
    if not case.is_real:
        assert case.groups is not None
        labels = np.where(case.groups < 0, case.size - 1, case.groups)
        return RIGHT * case.agreement(case.fit(init_params=labels))
    scores, floor = [-np.inf], 1e-6 * min(1, case.X.var(axis=0).min())
    for seed in range(10):
        labels = cluster.KMeans(case.size, n_init=1, random_state=seed).fit_predict(case.X)
        model = case.fit(init_params=labels, reg_covar=floor)
        scores += [] if has_collapsed(model, case.X) else [model.score(case.X)]
    return max(scores)


def measure(case: Case, wanted: float, seed: int) -> dict[str, Any]:
    began = time.perf_counter()
    model = case.fit(random_state=seed)
    found = {
        "case": f"{case.name} {case.shape} {case.size}",
        "seconds": time.perf_counter() - began,
    }
    agreement = np.nan if case.groups is None else case.agreement(model)
    if not case.is_real:
        return found | {"right": agreement >= wanted}
    lead = model.score(case.X) - wanted if np.isfinite(wanted) else np.nan
    return found | {
        "lead": lead,
        "level": lead > -LEVEL if lead == lead else np.nan,
        "ARI": agreement,
    }


def measure_all(trials: list[tuple[Case, float, int]], change: str) -> pd.DataFrame:
    """This needs a new process, since compiled code keeps the constants that it first saw."""
    warnings.simplefilter("ignore")
    pairs = (each.split("=") for each in change.split(";") if each)
    with patch.dict(vars(POLICY), {name: ast.literal_eval(value) for name, value in pairs}):
        return pd.DataFrame([measure(*trial) for trial in trials])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--vary", nargs="*", default=[], help="name=value, or a;b for both")
    parser.add_argument("--only", nargs="*", default=[""], help="parts of cases' names")
    parser.add_argument("--seeds", type=int, nargs="*", default=[0])
    parser.add_argument("--cache", help="a folder in which to keep the targets")
    parser.add_argument("--each", action="store_true", help="print every case")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    find_target = joblib.Memory(given.cache, verbose=0).cache(target)
    real = [(case, find_target(case)) for case in real_cases(given.data)]
    trials = [
        (case, wanted, seed)
        for seed in given.seeds
        for case, wanted in real + [(case, find_target(case)) for case in dirty_cases(seed)]
        if any(text in f"{case.name} {case.shape} {case.size}" for text in given.only)
    ]
    for change in ["", *given.vary]:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            table = process.submit(measure_all, trials, change).result()
        if given.each:
            print(table.groupby("case", sort=False).mean().astype(float).round(3).to_string())
        means = table.drop(columns=["case", "seconds"]).astype(float).clip(-0.1, None).mean()
        figures = "  ".join(f"{name} {value:.3f}" for name, value in means.items())
        print(
            f"{change or 'default':36}{figures}  {1e3 * stats.gmean(table.seconds):.1f} ms",
            flush=True,
        )


if __name__ == "__main__":
    main()
