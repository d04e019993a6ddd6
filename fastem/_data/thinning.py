"""Fewer rows that stand for all: a weighted sample, or each distinct row once."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fastem._data.block import KNOWN, WEIGHTS
from fastem._data.dataset import Dataset
from fastem._data.in_memory import InMemory
from fastem._data.sources import joined
from fastem._data.views import float_type, views
from fastem._kernels.passes.repeats import Tally
from fastem._policy import POLICY
from fastem._typing import Array

Rarity = Callable[[Array], Array]  # for each row, how many times likelier it is to be drawn

# Fewer rows than this are fitted in about the time that it would take to look for repeats.
_LEAST_ROWS_TO_TALLY = 4096
_SORT_KEYS = 8  # features. Rows that tie on all of these are nearly always repeats.


def thinned(data: Dataset, size: int, rarity: Rarity) -> InMemory:
    """About `size` rows and the rare ones, weighted so that any sum over them is unbiased.

    The draw is fixed, so that a fit from a given start needs no seed to be repeatable.
    """
    draw = functools.partial(_draw_by_rarity, size / data.total_weight, rarity)
    rows = joined(data.reduce_chunks(draw))
    rows = rows.with_extra(WEIGHTS, rows.weights * (data.total_weight / rows.weights.sum()))
    rows = replace(rows, dtype=data.dtype, has_missing=data.has_missing, is_sample=True)
    return rows.with_statistics(data.statistics)


def _draw_by_rarity(rate: float, rarity: Rarity, chunk: InMemory) -> list[InMemory]:
    weights = chunk.extras.get(WEIGHTS)
    chances = rarity(chunk.X)
    chances *= rate if weights is None else rate * weights
    known = chunk.extras.get(KNOWN)
    if known is not None:  # no label may be lost, however few rows have it
        least = POLICY.pilot_rows_per_cluster / np.bincount(known + 1)[known + 1]
        chances = np.where(chunk.weights > 0, np.maximum(chances, least), 0)
    rng = np.random.default_rng([chunk.n_rows, max(0, chunk.first_row)])
    kept = np.flatnonzero(rng.random(chunk.n_rows, np.float32) < chances)
    own = 1 if weights is None else weights[kept]
    found = InMemory.of(chunk.X.take(kept, 0), own / np.minimum(chances[kept], 1), chunk.dtype)
    return [found if known is None else found.with_extra(KNOWN, known[kept])]


def merged(rows: InMemory, least: int) -> InMemory:
    """A small table with its rows in order and repeats merged, if that leaves `least` rows.

    A fit to these does not depend on how the same rows were written down.
    """
    if rows.n_rows > POLICY.most_rows_to_merge or rows.is_merged:
        return rows
    if "merged" not in rows.derived:  # a fit and each of its starts ask for this
        weights, order = rows.weights, np.lexsort(rows.X.T[:_SORT_KEYS][::-1])
        order = order if rows.n_weighted == rows.n_rows else order[weights[order] > 0]
        X, is_first = rows.X[order], np.ones(len(order), bool)
        (X[1:] != X[:-1]).any(axis=1, out=is_first[1:])
        firsts = is_first.nonzero()[0]
        weights = np.add.reduceat(weights[order], firsts)
        rows.derived["merged"] = rows.subset(order[firsts], weights, is_merged=True)
    found = rows.derived["merged"]
    return rows if found.n_rows < least else found


def with_merged_statistics(data: Dataset) -> Dataset:
    """The same rows with the statistics of `merged`, which round alike for weights and copies."""
    if not isinstance(data, InMemory) or (rows := merged(data, 1)) is data:
        return data
    found = rows.with_rows(rows.X, {WEIGHTS: rows.weights}).statistics
    return data.with_statistics(replace(found, n_rows=data.n_rows))


def without_repeats(data: Dataset) -> Dataset:
    """Each distinct row with the weight of all its copies, where that pays or the rows are few."""
    if not isinstance(data, InMemory) or data.extras.keys() - {WEIGHTS}:
        return data
    # Rows of categories and counts repeat so often that it always pays to look.
    least = POLICY.most_rows_to_merge + 1 if data.coding else _LEAST_ROWS_TO_TALLY
    if data.n_rows < least:  # acceleration magnifies rounding, so the rows' order matters too
        return merged(data, 1)
    if "distinct" not in data.derived:  # a fit and its start may both ask for this
        data.derived["distinct"] = _distinct(data)
    return data.derived["distinct"] or data


def _distinct(data: InMemory) -> InMemory | None:
    """None unless at least half of the rows are repeats."""
    # If half of N rows are repeats, then at least 32 of 8 √N drawn at random are expected to be.
    n_drawn = int(8 * data.n_rows**0.5)
    drawn = np.random.default_rng(0).choice(data.n_rows, n_drawn, replace=False)
    if tallied(data.X[drawn], None, n_drawn - 16) is None:
        return None
    found = tallied(data.X, data.extras.get(WEIGHTS), data.n_rows // 2)
    if found is None:
        return None
    X, weights = found
    return data.with_rows(X, {WEIGHTS: weights}).with_statistics(data.statistics)


def tallied(X: Array, weights: Array | None, most: int) -> tuple[Array, Array] | None:
    """The distinct rows and their weights; or None, as soon as they are more than `most`."""
    tally = Tally(most, X.shape[1], float_type(X))
    for rows, view in views(X, float_type(X)):
        if not tally.add(view, np.empty(0) if weights is None else weights[rows]):
            return None
    return tally.result()
