"""`Summary`: a fitted model as a short table, in text and in HTML."""

import html
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from fastem._typing import Array

_MOST_COLUMNS, _MOST_ROWS = 12, 40


@dataclass(frozen=True, repr=False)
class Summary:
    """`print` shows it as text, and a notebook as a table. `facts` has its numbers, unrounded."""

    title: str
    facts: dict[str, Any]
    header: Sequence[Any]
    rows: Sequence[tuple[str, Sequence[Any]]]  # each has a name, and a value for each column

    def __repr__(self) -> str:
        parts = [[f"{name:<{max(map(len, self.facts))}}  {text}" for name, text in self._facts()]]
        table = self._table()
        first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
        parts += [
            ["  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in table]
        ]
        return "\n\n".join([self.title, *map("\n".join, parts)])

    def _repr_html_(self) -> str:
        def cells(tag: str, texts: Sequence[str]) -> str:
            return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

        def body(rows: Sequence[Sequence[str]]) -> str:
            return "".join(f"<tr>{cells('th', row[:1])}{cells('td', row[1:])}</tr>" for row in rows)

        header, *rows = self._table()
        return (
            # These classes keep a notebook from reading a name with dollars in it as mathematics.
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<table>{cells('caption', [self.title])}{body(self._facts())}</table>"
            f"<table><thead><tr>{cells('th', header)}</tr></thead>{body(rows)}</table></div>"
        )

    def _facts(self) -> list[tuple[str, str]]:
        return [(name, _text(value, decimals=2)) for name, value in self.facts.items()]

    def _table(self) -> list[list[str]]:
        def line(name: str, values: Sequence[Any]) -> list[str]:
            more = ["..."] * (len(values) > _MOST_COLUMNS)
            return [_text(name), *map(_text, values[:_MOST_COLUMNS]), *more]

        found = [line("", self.header), *(line(*row) for row in self.rows[:_MOST_ROWS])]
        if (n_more := len(self.rows) - _MOST_ROWS) > 0:
            found.append(line(f"and {n_more:,} more", [""] * len(self.header)))
        return found


def _text(value: Any, decimals: int = 0) -> str:
    """A number has at least four digits and its `decimals`. Text keeps to one line."""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, float | np.floating):
        is_long = 10 ** (3 - decimals) <= abs(float(value)) < 1e15
        return f"{value:.{decimals}f}" if is_long else f"{value:#.4g}"
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in str(value))


def feature_names(estimator: BaseEstimator, n_features: int) -> list[str]:
    names = getattr(estimator, "feature_names_in_", getattr(estimator, "column_labels_", None))
    return [f"feature {j}" for j in range(n_features)] if names is None else list(names)


def table_rows(estimator: BaseEstimator, profile: dict[str, Array]) -> list[tuple[str, Any]]:
    """A row for each array of shape (K,), and for each column of one of shape (K, D)."""
    rows = []
    for title, values in profile.items():
        title = {"weights": "weight", "means": "mean"}.get(title, title)
        if values.ndim == 1:
            rows.append((title, values))
        elif values.shape[1:] == (getattr(estimator, "n_features_in_", values.shape[1]),):
            names = feature_names(estimator, values.shape[1])
            rows += [(f"{title} {name}", own) for name, own in zip(names, values.T, strict=True)]
    return rows


def summarise(
    estimator: BaseEstimator, facts: dict[str, Any], profile: dict[str, Array]
) -> Summary:
    """The columns are classes, if the estimator has any, and else components."""
    rows = table_rows(estimator, profile)
    header = getattr(estimator, "classes_", np.arange(len(rows[0][1]))).tolist()
    return Summary(type(estimator).__name__, facts, header, rows)


def size_facts(estimator: BaseEstimator) -> dict[str, Any]:
    """What is known of the rows that it was fitted to, and of the fit."""
    known = vars(estimator)
    titles = {
        "n_samples_seen_": "rows",
        "weight_seen_": "total weight",
        "n_features_in_": "features",
        "converged_": "converged",
        "n_iter_": "iterations",
    }
    if known.get("weight_seen_") == known.get("n_samples_seen_"):
        del titles["weight_seen_"]
    return {title: known[name] for name, title in titles.items() if name in known}
