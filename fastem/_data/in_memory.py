"""Rows in memory: as the user holds them, and perhaps in a packed copy too."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import numpy as np

from fastem._data.block import KNOWN, WEIGHTS, Block, PackedBlock, lay_out, places_of
from fastem._data.coding import Coding
from fastem._data.dataset import Dataset, Labeller
from fastem._data.missing import missing_counts, pattern_keys
from fastem._data.statistics import ColumnStatistics, RowTotals
from fastem._data.validation import check_directions
from fastem._data.views import (
    exact_type,
    float_type,
    in_row_order,
    is_short,
    pieces,
    readable_type,
    taken,
    unit_rows,
    views,
)
from fastem._kernels.micro.rows import Rows, as_rows, is_stored_by_row
from fastem._kernels.micro.shortlists import Shortlists
from fastem._kernels.micro.strips import View
from fastem._kernels.passes import packing
from fastem._kernels.runtime.processor import aligned, strip_height, strip_rows
from fastem._policy import POLICY
from fastem._typing import FLOAT64, Array, DType, T

# With fewer rows, sorting them costs more than pruning saves.
_LEAST_ROWS_TO_SORT = 4096
_LABELS = "latest labels"  # the extra in which `unlisted` leaves labels for `shortlisted`

B = TypeVar("B", bound=Block)


@dataclass(frozen=True, eq=False)
class InMemory(Dataset):
    X: Array
    extras: Mapping[str, Array]  # without `WEIGHTS`, every row has weight 1
    first_row: int = 0  # the number of X[0], if this is a chunk of more rows
    is_merged: bool = False  # whether X is known to be sorted, and to have no repeats
    is_sample: bool = False  # whether they were drawn from more rows, and stand for those
    # If these are given, the rows stand for (X − shift) · scale.
    rescaling: tuple[Array, Array] | None = None
    is_unit: bool = False  # whether they stand for X's rows over their lengths. See `directions`.
    known_label: int = -1  # as `Block.label`
    keeps_dtype: bool = False  # whether blocks view the rows in their own dtype, unconverted
    keeps_missing: bool = False  # whether incomplete rows stay in the same blocks as the others
    packed_blocks: tuple[PackedBlock, ...] | None = None

    @classmethod
    def of(
        cls,
        X: Array,
        weights: Array | None = None,
        dtype: DType | None = None,
        has_missing: bool = False,
        coding: Coding | None = None,
    ) -> Self:
        extras = {} if weights is None else {WEIGHTS: weights}
        dtype = float_type(X) if dtype is None else dtype
        return cls(X, extras, dtype=dtype, has_missing=has_missing, coding=coding)

    @property
    def n_features(self) -> int:
        return self.X.shape[1]

    @functools.cached_property
    def totals(self) -> RowTotals:
        return RowTotals.of(len(self.X), self.extras.get(WEIGHTS))

    @functools.cached_property
    def statistics(self) -> ColumnStatistics:
        weights, convert = self.relative_weights, self._converter
        return ColumnStatistics.of(self.X, weights, self.weight_unit, self.has_missing, convert)

    @property
    def is_short(self) -> bool:
        return is_short(self.X)

    @property
    def has_known_labels(self) -> bool:
        return KNOWN in self.extras

    @property
    def weights(self) -> Array:
        return self.extras[WEIGHTS] if WEIGHTS in self.extras else np.ones(len(self.X))

    @functools.cached_property
    def relative_weights(self) -> Array | None:
        """The weights in units of `weight_unit`, or None if they are all equal."""
        weights = self.extras.get(WEIGHTS)
        if weights is None or weights.min() == weights.max():
            return None
        # A positive weight must not underflow to zero.
        return np.maximum(weights / self.weight_unit, 1e-290 * (weights > 0))

    @property
    def weights_in_units(self) -> Array:
        """`relative_weights`, with ones in place of None."""
        return np.ones(len(self.X)) if self.relative_weights is None else self.relative_weights

    @functools.cached_property
    def derived(self) -> dict[str, Any]:
        """A place to keep other datasets that were made from this one."""
        return {}

    def reduce_chunks(self, function: Callable[[Self], T]) -> T:
        return function(self)

    def label(self, function: Labeller, n_values: int) -> Array:
        return function(self.X)

    def sample(self, n_clusters: int, rng: np.random.RandomState) -> Self:
        return self

    def seen_as(self, make_block: Callable[[Self], T]) -> T:
        return make_block(self)

    # Other rows, made from these

    def with_extra(self, name: str, values: Array) -> Self:
        return self._changed(extras={**self.extras, name: values})

    def prepared(self, function: Callable[[Self], Self]) -> Self:
        return function(self)

    def unparted(self) -> Self:
        """The same rows, for passes that take NaN as it comes."""
        is_parted = self.has_missing and not self.keeps_missing
        return self._changed(keeps_missing=True) if is_parted else self

    @property
    def is_parted(self) -> bool:
        """Whether some rows go to blocks of their own, for what they lack or for their labels."""
        return (self.has_missing and not self.keeps_missing) or self.has_known_labels

    def unlabelled(self) -> Self:
        if not self.has_known_labels:
            return self
        return self._changed(extras={k: each for k, each in self.extras.items() if k != KNOWN})

    def _by_label(self) -> Iterator[tuple[Array, Self]]:
        """For each known label, and for none: the indices of its rows, and a copy of those."""
        known, bare, used = self.extras[KNOWN], self.unlabelled(), np.flatnonzero(self.weights)
        order, weights = used[known[used].argsort(kind="stable")], self.extras.get(WEIGHTS)
        for indices in np.split(order, np.flatnonzero(np.diff(known[order])) + 1):
            part = bare.subset(indices, None if weights is None else weights[indices])
            yield indices, part._changed(known_label=int(known[indices[0]]))

    @functools.cached_property
    def _labelled_blocks(self) -> list[Block]:
        return [part._as_part(each) for _, part in self._by_label() for each in part.blocks()]

    def _as_part(self, block: B) -> B:
        """A block of one label's rows, marked as one part of a dataset that has other labels."""
        return replace(block, label=self.known_label, holds_most=False)

    def rescaled(self, units: Array) -> Self:
        """The rows centred, with each feature measured in its entry of `units`."""
        statistics = self.statistics
        rescaling = statistics.scale.centre, 1 / units
        return self._changed(rescaling=rescaling, statistics=statistics.in_units(units))

    def directions(self, may_copy: bool = True) -> Self:
        """The rows over their lengths. Without a copy, only k-means can read them."""
        check_directions(self.X, self.first_row)
        if may_copy:
            return replace(self, X=unit_rows(self.X, self.dtype))
        return replace(self, is_unit=True)

    def in_row_order(self) -> Self:
        """The same rows, copied if that is what it takes for `by_row` to read them in place."""
        X = in_row_order(self.X, self.dtype, self._converter if self.rescaling else None)
        return self if X is self.X else self._changed(X=X, rescaling=None)

    def subset(self, indices: Array, weights: Array | None, is_merged: bool = False) -> Self:
        """Some rows with new weights, which stand for all: they keep the whole's statistics."""
        extras = {name: values[indices] for name, values in self.extras.items() if name != WEIGHTS}
        extras |= {} if weights is None else {WEIGHTS: weights}
        X = taken(self.X, indices)
        X = unit_rows(X, self.dtype) if self.is_unit else X
        found = self._changed(
            X=X, extras=extras, is_merged=is_merged, is_unit=False, statistics=self.statistics
        )
        for name in ("totals", "relative_weights", "_pattern_keys"):
            vars(found).pop(name, None)
        return found

    def with_rows(self, X: Array, extras: Mapping[str, Array]) -> Self:
        """Other rows of the same columns. Unlike a `subset`, they have statistics of their own."""
        return type(self)(
            X, extras, dtype=self.dtype, has_missing=self.has_missing, coding=self.coding
        )

    def filled_as(self, X: Array) -> Self:
        """With X, a copy of the rows in which every missing value has been filled."""
        return self._changed(X=X, has_missing=False, is_merged=False, statistics=self.statistics)

    def unconverted(self) -> Self:
        """The same rows, for passes that read one at a time in any dtype. Nothing is packed."""
        # Passes leave out the rows of weight zero, which takes a copy. Make that only once.
        kept = None if self.n_weighted == self.n_rows else self.weights > 0
        rows = self if kept is None else self.subset(kept, self.weights[kept])
        return rows._changed(keeps_dtype=True)

    def _changed(self, **values: Any) -> Self:
        other = super()._changed(**{"packed_blocks": None} | values)
        for name in ("_incomplete_block", "_labelled_blocks", "derived"):
            vars(other).pop(name, None)
        return other

    # Reading rows

    def take(self, indices: Array | slice) -> Array:
        rows = self.X[indices].astype(np.float64, order="C")
        return self._converter(rows) if self._converter else rows

    def views(self) -> Iterator[tuple[slice, View]]:
        return views(self.X, self.dtype, self._converter)

    def by_row(self) -> Rows:
        """For passes that take one row at a time."""
        return as_rows(self.in_row_order().X, self.is_unit)

    def parts_by_row(self) -> Iterator[tuple[slice, Rows]]:
        """`by_row` for a single pass, which need not hold a copy of all the rows at once."""
        is_in_place = is_stored_by_row(self.X) and not self.rescaling
        for part in [slice(None)] if is_in_place else pieces(self.X):
            yield part, self._changed(X=self.X[part]).by_row()

    @property
    def _converter(self) -> Callable[[Array], Array] | None:
        """From rows of X to those that they stand for."""
        if rescaling := self.rescaling:
            return lambda rows: (rows - rescaling[0]) * rescaling[1]
        return functools.partial(unit_rows, dtype=self.dtype) if self.is_unit else None

    def blocks(self) -> Iterable[Block]:
        """The packed blocks, if there are any. One pass would not repay packing."""
        if self.packed_blocks is not None:
            return self.packed_blocks
        if self.has_known_labels:
            return self._labelled_blocks
        if self.is_parted:
            return [replace(block, holds_most=False) for block in self.packed().packed_blocks or ()]
        return self.blocks_in_place(self.statistics.mean)

    def blocks_in_place(self, centre: Array) -> Iterator[Block]:
        """Blocks that read complete rows where they lie."""
        stored = readable_type(self.X) if self.keeps_dtype else float_type(self.X)
        dtype, unit = FLOAT64 if self.keeps_dtype else self.dtype, self.weight_unit
        for rows, view in views(self.X, stored):
            columns: dict[str, Any] = {name: each[rows] for name, each in self.extras.items()}
            weights = self.relative_weights
            if weights is not None and not weights[rows].all():
                if (kept := weights[rows] > 0).any():
                    columns = {name: each[kept] for name, each in columns.items()}
                    part = replace(self, X=self.X[rows][kept], extras=columns)
                    yield from part.blocks_in_place(centre)
                continue
            columns[WEIGHTS] = 1 if weights is None else weights[rows]
            n_rows = view.n_rows
            extras = {
                name: lay_out(each, slice(n_rows), n_rows, dtype) for name, each in columns.items()
            }
            yield Block(view, extras, unit, unit * extras[WEIGHTS].sum(dtype=np.float64), centre)

    # Packing. The copy belongs to the dataset that is returned, and is freed with that.

    def ordered_by(self, labeller: Labeller | None) -> Self:
        if self.packed_blocks is not None:
            return self
        is_worthwhile = self.n_weighted >= _LEAST_ROWS_TO_SORT
        return self.packed(labeller(self.X) if labeller and is_worthwhile else None)

    def packed(self, labels: Array | None = None) -> Self:
        """With a copy of the rows in strips, sorted by `labels` if there are any.

        Incomplete rows make a second block, in float64, and are sorted by what they lack. Rows
        with no values at all are in neither block, since they say nothing of the parameters unless
        their label is known. Each known label has blocks of its own.
        """
        if self.has_known_labels:
            found = [
                part._as_part(block)
                for indices, part in self._by_label()
                for block in part.packed(None if labels is None else labels[indices]).blocks()
            ]
            return self._changed(packed_blocks=tuple(found))
        if not self.is_parted:
            return self._changed(packed_blocks=(self.pack(labels),))
        complete = self._only(self._pattern_keys == 0)
        blocks = []
        if complete is not None:
            holds_most = 2 * complete.total_weight >= self.total_weight
            blocks.append(replace(complete.pack(labels), holds_most=holds_most))
        if self._incomplete_block is not None:
            blocks.append(self._incomplete_block)
        return self._changed(packed_blocks=tuple(blocks))

    def shortlisted(self, labeller: Labeller, proportions: Array) -> Self:
        """A sorted copy, whose first E-step lists the components to which the later ones keep.

        The smaller a component is, the less it takes to list it. Otherwise it could only shrink.
        """
        labels = self.extras[_LABELS] if _LABELS in self.extras else labeller(self.X)
        if self.keeps_dtype:
            order = labels.argsort(kind="stable")
            rows = self.subset(order, self.weights[order])
        else:
            rows = self.packed(labels)
        thresholds = POLICY.least_listed * np.minimum(1, len(proportions) * proportions)
        blocks = list(rows.blocks())
        for number, block in enumerate(blocks):
            if not block.most_missing:  # such rows are sorted by what they lack
                lists = Shortlists.blank(block.weights, thresholds)
                blocks[number] = replace(block, shortlists=lists)
        return rows._changed(packed_blocks=tuple(blocks))

    def unlisted(self) -> Self:
        """Without the copy that `shortlisted` made, but with labels by which to sort the next."""
        parts = []
        for block in self.packed_blocks or ():
            if block.shortlists and isinstance(block, PackedBlock):
                parts.append(block.in_given_order(block.shortlists.labels))
            elif block.shortlists:
                parts.append(block.shortlists.labels[block.weights > 0])
        return self.with_extra(_LABELS, np.concatenate(parts).astype(np.int32)) if parts else self

    def one_block(self) -> PackedBlock:
        """Complete rows as one block, which is packed now unless they already are."""
        return self.packed_blocks[0] if self.packed_blocks else self.pack()

    def pack(self, labels: Array | None = None, into: PackedBlock | None = None) -> PackedBlock:
        """One block of all the rows. It may overwrite an earlier one that the caller owns."""
        places = places_of(len(self.X), self.relative_weights, labels)
        lanes = strip_rows(self.dtype)
        n_strips, spare = -(-self.n_weighted // lanes), -self.n_weighted % lanes
        if into is None:
            strips = aligned((n_strips, strip_height(self.n_features), lanes), self.dtype)
            weights = aligned((n_strips, lanes), self.dtype)
        else:
            strips, weights = into.rows, into.weights
        shift, scale = self.rescaling or (np.empty(0), np.empty(0))
        for rows, view in self.views() if self.is_unit else views(self.X, exact_type(self.X)):
            own = np.empty(0) if self.relative_weights is None else self.relative_weights[rows]
            packing.pack(view, own, places[rows], shift, scale, strips, weights)
        strips[-1, :, lanes - spare :] = strips[-1, :, :1]
        weights[-1, lanes - spare :] = 0
        extras = {WEIGHTS: weights} | {
            name: lay_out(values, places, self.n_weighted, self.dtype)
            for name, values in self.extras.items()
            if name != WEIGHTS
        }
        totals = self.weight_unit, self.total_weight
        return PackedBlock(strips, extras, *totals, self.statistics.mean, places, holds_most=True)

    @functools.cached_property
    def _pattern_keys(self) -> Array:
        return pattern_keys(self.X)

    @functools.cached_property
    def _incomplete_block(self) -> PackedBlock | None:
        counts = missing_counts(self._pattern_keys)
        is_used = (counts > 0) & ((counts < self.n_features) | (self.known_label >= 0))
        if (rows := self._only(is_used)) is None:
            return None
        patterns = np.zeros(len(counts), np.int32)
        patterns[is_used] = np.unique(self._pattern_keys[is_used], return_inverse=True)[1]
        most_missing = int(counts[is_used].max())
        return replace(rows.widened().pack(patterns), most_missing=most_missing, holds_most=False)

    def _only(self, is_kept: Array) -> Self | None:
        """With weight zero for the other rows, so that no copy is made; or None, if that is all."""
        weights = self.weights * is_kept
        if not weights.any():
            return None
        found = replace(self, extras={**self.extras, WEIGHTS: weights})
        return found.with_statistics(self.statistics)
