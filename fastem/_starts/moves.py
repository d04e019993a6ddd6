"""Moving a component from where it is least needed to where another would best be split.

EM cannot do that by itself. The idea is from Ueda, Nakano, Ghahramani and Hinton (2000), "SMEM
algorithm for mixture models". The ways of splitting and of ranking moves are fastem's own. All of
them work on the rows' labels, so they serve any kind of component.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastem._engine.evaluation import INVALID
from fastem._policy import POLICY
from fastem._starts.trials import Trial, Trials
from fastem._starts.whitening import whitened
from fastem._typing import Array

_TRACE = 1e-30  # of responsibility, which even float32 can hold
_ROUNDING = 1e-7  # what is left of a row's density without the components that own it


def split_and_merge(trials: Trials, best: Trial, rng: np.random.Generator) -> Trial:
    """Go on until a few rounds of moves in a row have failed, or no move is worth trying."""
    # Further rounds split in other directions, of which one feature has none.
    n_failures, n_rounds = 0, POLICY.move_rounds if trials.sample.n_features > 1 else 1
    while n_failures < n_rounds and trials.steps_left > 0:
        n_failures, n_tried = n_failures + 1, 0
        with contextlib.suppress(*INVALID):  # a move may leave a component that cannot be fitted
            for labels in _moves(trials, best.params, rng):
                n_tried += 1
                if found := trials.better(best, labels):
                    best, n_failures = found, 0
                    break
            if not n_tried:
                break
    return best


def _moves(trials: Trials, params: Any, rng: np.random.Generator) -> Iterator[Array]:
    """Labels for the most promising moves, of which the best comes first."""
    size, table = trials.size, trials.infer(params, "responsibilities")
    labels = _drawn(table, rng)
    costs = _removal_costs(trials, params, table, labels)
    is_moved, gains = _splits(trials, labels, rng)
    costs *= 1 + 1e-3 * np.arange(size) / size  # or rounding would choose between two neighbours
    promise = np.maximum(gains, 1e-6) / np.maximum(costs, 1e-6)[:, None]
    np.fill_diagonal(promise, 0)
    for _ in range(POLICY.moves_each_round):
        removed, split = np.unravel_index(promise.argmax(), promise.shape)
        if promise[removed, split] < POLICY.least_promise or trials.steps_left <= 0:
            return
        promise[removed, split] = 0
        moved, orphans = labels.copy(), np.flatnonzero(labels == removed)
        moved[orphans] = _drawn((table[orphans] + _TRACE) * (np.arange(size) != removed), rng)
        moved[(moved == split) & is_moved] = removed
        yield moved


def _drawn(table: Array, rng: np.random.Generator) -> Array:
    """A label for each row, by its odds. The likeliest labels would erase the overlaps."""
    sums = table.cumsum(axis=1)
    return np.argmax(sums > (rng.random(len(sums)) * sums[:, -1])[:, None], axis=1)


def costs_of_loss(table: Array, weights: Array) -> Array:
    """What each component's loss would cost a row, if the others kept their shapes."""
    rest, weights = np.maximum(1 - table, _ROUNDING), weights / weights.sum()
    return np.log(weights @ rest) - weights @ np.log(rest)


def _removal_costs(trials: Trials, params: Any, table: Array, labels: Array) -> Array:
    """A component's rows may be shared out, or all go to its nearest neighbour."""
    size, weights = trials.size, trials.sample.weights
    seconds = np.argmax(table * (np.arange(size) != labels[:, None]), axis=1)
    votes = np.bincount(size * labels + seconds, weights, size * size).reshape(size, size)
    np.fill_diagonal(votes, -1)
    pairs = np.array([range(size), votes.argmax(axis=1)])
    joining = _joining_costs(trials, params, table, labels, pairs)
    return np.minimum(costs_of_loss(table, weights), joining)


def _splits(trials: Trials, labels: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Which half of its component each row would go to, and what each split would gain a row.

    All the halves are fitted at once. A split's gain is what would be lost if it alone were undone.
    """
    size, is_moved = trials.size, _halves(trials, labels, rng)
    if not trials.builder.is_built_in:  # so a guess must do
        weights = np.bincount(labels, trials.sample.weights, size) / trials.sample.total_weight
        return is_moved, weights * rng.random(size)
    trials.steps_left -= POLICY.halving_steps  # each costs double
    initial = trials.build(labels + size * is_moved, times=2)
    halved = trials.run(initial, most=POLICY.halving_steps).params
    table = trials.infer(halved, "responsibilities")
    labels, pairs = _drawn(table, rng), np.arange(2 * size).reshape(2, size)
    gains = _joining_costs(trials, halved, table, labels, pairs)
    return labels >= size, gains - trials.noise(labels % size)


def _halves(trials: Trials, labels: Array, rng: np.random.Generator) -> Array:
    """Cut each component's rows in two: through their mean, or so as to part an outlying row."""
    rows, is_moved = trials.sample, np.zeros(len(labels), bool)
    weights, order = rows.weights, np.argsort(labels, kind="stable")
    for members in np.split(order, np.cumsum(np.bincount(labels))[:-1]):
        if len(members) > 1:
            Z = whitened(rows.X[members], weights[members], trials.builder.layout)
            squares = np.einsum("ij,ij->i", Z, Z)
            is_outlying = rng.random() < POLICY.outlying_splits
            row = _drawn((weights[members] * squares ** (3 * is_outlying))[None], rng)[0]
            is_moved[members] = Z @ Z[row] > is_outlying * POLICY.outlying_cut * squares[row]
    return is_moved


def _joining_costs(trials: Trials, params: Any, table: Array, labels: Array, pairs: Array) -> Array:
    """For each of the pairs (2, K) of components, what it would cost a row to make them one."""
    rows, (first, second) = trials.sample, pairs
    members = [np.flatnonzero((labels == j) | (labels == k)) for j, k in pairs.T]
    indices, owners = np.concatenate(members), np.repeat(range(len(first)), list(map(len, members)))
    copies = rows.subset(indices, rows.weights[indices])
    joined = trials.build(owners, rows=copies).params
    logs = trials.infer(joined, "evidence") - trials.infer(params, "evidence")
    # A row may be in several pairs, which made every joined weight this many times too small.
    ratios = np.exp(np.minimum(logs, 30)) * (copies.total_weight / rows.total_weight)
    densities = trials.infer(joined, "responsibilities") * ratios[:, None]
    densities += np.maximum(1 - table[:, first] - table[:, second], _ROUNDING)
    return -(rows.weights / rows.total_weight) @ np.log(densities)
