"""Columns of any kind as one table of numbers, in which a category is its place in a list."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from fastem._data.cells import Cells, Factors, name_of
from fastem._data.decoding import table_like
from fastem._data.validation import check_width
from fastem._policy import POLICY
from fastem._typing import Array

CATEGORICAL, GAUSSIAN, POISSON = KINDS = "categorical", "gaussian", "poisson"
AUTO = "auto"
MOST_CATEGORIES = 100_000  # in one column
# A Poisson log density is a difference of terms that grow with the count, so it loses digits.
_MOST_COUNT = 1e10


class Column(NamedTuple):
    name: Any  # or its position, if it has none
    kind: str  # it stays `AUTO` until some value is seen
    categories: tuple[Any, ...] = ()
    n_values: int = 0  # how many rows those categories were found in
    declared: tuple[Any, ...] = ()  # the order that its dtype gives to categories, if it does

    def joined(self, other: "Column") -> "Column":
        """New categories come last, so that the codes so far keep their meaning."""
        if AUTO in (self.kind, other.kind):
            return other._replace(name=self.name) if self.kind == AUTO else self
        if self.kind != other.kind:
            raise ValueError(
                f"Column {self.name!r} holds categories in some rows and numbers in others. Say "
                "which it is, by columns=."
            )
        categories = tuple(dict.fromkeys(self.categories + other.categories))
        found = self._replace(categories=categories, n_values=self.n_values + other.n_values)
        return found._replace(declared=self.declared or other.declared).checked(is_whole=False)

    def checked(self, is_whole: bool = True) -> "Column":
        size, has_enough_rows = len(self.categories), self.n_values >= POLICY.least_identifier_rows
        if is_whole and has_enough_rows and size > POLICY.identifier_fraction * self.n_values:
            raise ValueError(
                f"Column {self.name!r} has a different value in nearly every row: {size:,} in "
                f"{self.n_values:,}. Drop it if it is an identifier, or else make numbers of it."
            )
        if is_whole:
            _refuse_twins(self.name, self.categories)
        if size > MOST_CATEGORIES:
            raise ValueError(
                f"Column {self.name!r} has more categories than the limit of {MOST_CATEGORIES:,}. "
                "Drop it if it is an identifier, or else group its values."
            )
        return self

    def in_order(self) -> "Column":
        ranks = {each: rank for rank, each in enumerate(self.declared)}
        order = sorted(
            self.categories, key=lambda each: (ranks.get(each, math.inf), type(each) is str, each)
        )
        return self._replace(categories=tuple(order))


def _refuse_twins(name: Any, categories: Sequence[Any]) -> None:
    """Otherwise "1" for 1 would pass for another category, and a whole column could be lost."""
    texts = {each.lower().removesuffix(".0"): each for each in categories if type(each) is str}
    for each in categories:
        if type(each) is not str and each is not None and str(each).lower() in texts:
            raise ValueError(
                f"Column {name!r} has the category {each!r}, and also the text "
                f"{texts[str(each).lower()]!r}. Make them all text, or all not."
            )


@dataclass(frozen=True)
class Coding:
    columns: tuple[Column, ...]
    library: str | None = None  # of the frame that they came from

    @classmethod
    def survey(cls, cells: Cells, kinds: Sequence[str], weights: Array | None) -> Self:
        """With the categories that rows of positive weight have, in no particular order."""
        columns = []
        for j, (name, kind) in enumerate(zip(cells.names, kinds, strict=True)):
            if kind == AUTO and (is_text := cells.is_categorical(j)) is not None:
                kind = CATEGORICAL if is_text else GAUSSIAN
            found = _seen(cells.factors(j), weights) if kind == CATEGORICAL else ()
            columns.append(Column(name, kind, *found))
        return cls(tuple(columns), cells.library)

    def __add__(self, other: Self) -> Self:
        return replace(self, columns=tuple(map(Column.joined, self.columns, other.columns)))

    def settled(self, earlier: Self | None) -> Self:
        """The coding for a fit to the surveyed rows, which may go on from an `earlier` one."""
        found = replace(self, columns=tuple(each.in_order() for each in self.columns))
        columns = (earlier + found if earlier else found).columns
        typed = (each._replace(kind=GAUSSIAN) if each.kind == AUTO else each for each in columns)
        return replace(earlier or self, columns=tuple(each.checked() for each in typed))

    @property
    def kinds(self) -> list[str]:
        return [each.kind for each in self.columns]

    def unlisted_in(self, other: Self) -> dict[Any, set[Any]]:
        """Those of each column's categories that another coding of the same columns lacks."""
        if self.kinds != other.kinds:
            raise ValueError(f"The kinds of the columns differ: {self.kinds} and {other.kinds}.")
        pairs = zip(self.columns, other.columns, strict=True)
        found = {mine.name: {*mine.categories} - {*theirs.categories} for mine, theirs in pairs}
        return {name: own for name, own in found.items() if own}

    def places(self, kind: str) -> Array:
        return np.array([j for j, each in enumerate(self.columns) if each.kind == kind], np.intp)

    def table(self, cells: Cells) -> Array:
        """A category that is not listed is NaN, as a null is."""
        check_width(len(cells.names), len(self.columns), cells.estimator_name)
        found = cells.numbers(self.places(CATEGORICAL))
        for j in self.places(POISSON):
            _check_counts(found[:, j], self.columns[j].name)
        for j in self.places(CATEGORICAL):
            column, (codes, values, _) = self.columns[j], cells.factors(j)
            places = {each: place for place, each in enumerate(column.categories)}
            numbers = np.array([*(places.get(each, np.nan) for each in values), np.nan])
            if np.isnan(numbers[:-1]).any():
                _refuse_twins(column.name, [*column.categories, *values])
            numbers.take(codes, out=found[:, j], mode="wrap")
        return found

    def categories_in(self, table: Array) -> dict[int, Array]:
        """The objects that each categorical column of a complete table stands for."""
        return {
            j: np.array(self.columns[j].categories, object)[table[:, j].astype(np.intp)]
            for j in self.places(CATEGORICAL).tolist()
        }

    def rows(self, table: Array) -> Any:
        """A complete table in the form of those that were surveyed."""
        found = list(table.T)
        for j in self.places(CATEGORICAL):
            found[j] = _exact_array(self.columns[j].categories).take(found[j].astype(np.intp))
        for j in self.places(POISSON):
            found[j] = found[j].astype(np.int64)
        return table_like([each.name for each in self.columns], found, self.library)


def _exact_array(categories: Sequence[Any]) -> Array:
    """It has NumPy's own dtype, unless they are text or that would round some."""
    typed = np.array(categories, object if str in map(type, categories) else None)
    return typed if typed.tolist() == list(categories) else np.array(categories, object)


def _seen(factors: Factors, weights: Array | None) -> tuple[tuple[Any, ...], int, tuple[Any, ...]]:
    codes, values, declared = factors
    used = codes if weights is None else codes[weights > 0]
    counts = np.bincount(used + 1, minlength=len(values) + 1)[1:].tolist()
    seen = [pair for pair in zip(values, counts, strict=True) if pair[0] is not None and pair[1]]
    return tuple(dict(seen)), sum(count for _, count in seen), declared


def _check_counts(values: Array, name: Any) -> None:
    if (is_bad := (values < 0) | (values > np.floor(values)) | (values > _MOST_COUNT)).any():
        raise ValueError(
            f'Column {name!r} is "poisson", so it must hold whole numbers from 0 to '
            f"{_MOST_COUNT:.0e}, but it has {values[is_bad][0]:g}."
        )


class Coder(NamedTuple):
    """How an estimator asks for its rows to be coded."""

    columns: Any  # one kind for all, or one for each in order, or some by name or position
    earlier: Coding | None = None  # that of a model which is to go on

    def kinds(self, names: Sequence[Any]) -> list[str]:
        stated = self.columns
        if isinstance(stated, Mapping):
            found = [AUTO] * len(names)
            for key, kind in stated.items():
                found[_position(key, names)] = kind
        else:
            found = [stated] * len(names) if isinstance(stated, str) else list(stated)
        if len(found) != len(names):
            raise ValueError(f"columns gives {len(found)} kinds, but X has {len(names)} columns.")
        for name, kind in zip(names, found, strict=True):
            if not isinstance(kind, str) or kind not in (AUTO, *KINDS):
                raise ValueError(f"Column {name!r} must be one of {(AUTO, *KINDS)}, not {kind!r}.")
        if self.earlier is None:
            return found
        before = self.earlier.kinds
        if any(now not in (AUTO, then) for now, then in zip(found, before, strict=True)):
            raise ValueError("A warm_start or partial_fit cannot change the kind of a column.")
        return before

    def survey(self, cells: Cells, weights: Array | None) -> Coding:
        if self.earlier is not None:
            check_width(len(cells.names), len(self.earlier.columns), cells.estimator_name)
        return Coding.survey(cells, self.kinds(cells.names), weights)


def _position(key: Any, names: Sequence[Any]) -> int:
    if name_of(key) in names:
        return list(names).index(name_of(key))
    if isinstance(key, int | np.integer) and -len(names) <= key < len(names):
        return int(key)
    raise ValueError(f"columns names {key!r}, which is not a column of X.")
