"""Each row's nearest few centres, exactly, by measuring only those that pass a screen."""

import math
from typing import NamedTuple

import numpy as np

from fastem._kernels.micro.ranking import middle_of, rounding_slack
from fastem._kernels.micro.rows import Rows, first_byte, padded, read_row, squared_distance
from fastem._kernels.micro.screen import (
    PANEL,
    Screen,
    bound_distances,
    encode,
    measure_survivors,
    note_row,
)
from fastem._kernels.micro.strips import MOVE_WORK
from fastem._kernels.runtime.codes import CENTRE_ZERO, MOST_BYTE_FEATURES, are_bytes
from fastem._kernels.runtime.compiler import kernel, micro_kernel
from fastem._kernels.runtime.processor import BYTE_PRODUCTS, QUAD, aligned
from fastem._kernels.runtime.scratch import Room, part_of
from fastem._kernels.runtime.threads import Schedule, Slab
from fastem._typing import Array, Buffer, DType

_TILE = 32  # rows that are screened together, so that a panel is read from near the core
_PANELS = 1024 // PANEL  # and the panels, so that their bounds stay there too
_LEAST_BYTE_FEATURES = 24
_FAST_FRACTION, _LEAST_SAVED_ROWS = 0.25, 256  # for `_lower_rivals`
_PROBED_ROWS = 32
_PROBED = np.random.default_rng(0).random(_PROBED_ROWS)  # where they are, as fractions of all


class Nearest(NamedTuple):
    """What the pass writes."""

    labels: Array  # (N, n): the nearest centres, nearest first
    errors: Array  # (N, n): their squared distances
    rivals: Array  # (N,), or empty: no other centre is nearer than this

    @classmethod
    def allocate(cls, n_rows: int, n: int, dtype: DType, has_rivals: bool = False) -> "Nearest":
        labels, errors = np.empty((n_rows, n), np.int32), np.empty((n_rows, n), dtype)
        return cls(labels, errors, np.empty(n_rows * has_rivals))


class _Tile(NamedTuple):
    rows: Buffer  # (rows, D), `padded`
    codes: Buffer  # likewise
    factors: Buffer  # (rows, 4)
    notes: Buffer  # (rows, 2): its `square`, and the least square of a centre that was left out
    numbers: Buffer  # (rows, 2): its own, and that of any centre that has been measured
    bounds: Buffer  # (rows, panels, PANEL)
    least: Buffer  # (rows, PANEL)


@kernel
def _encode_centres(slab: Slab, screen: Screen, scratch: Array, words: Array) -> None:
    """`words` is the screen's, as (panels, words, PANEL, the codes in a word)."""
    codes, n_each = scratch[slab.thread, 0], words.shape[3]
    for k in range(slab.start * PANEL, min(slab.stop * PANEL, len(screen.centres))):
        coding = encode(screen.centres[k], screen, CENTRE_ZERO - 1, codes)
        panel, lane = words[k // PANEL], k % PANEL
        for term in range(4):
            screen.terms[k // PANEL, term, lane] = coding[term]
        for j in range(len(panel)):
            for i in range(4 if are_bytes(codes) else 1):
                panel[j, lane, i] = codes[np.uintp(j * n_each + i)] + CENTRE_ZERO * are_bytes(codes)


@micro_kernel
def _search_tile(screen: Screen, tile: _Tile, n_rows: int, coming: Array, out: Nearest) -> int:
    rows, codes, factors, notes, numbers, bounds, least = tile
    n_measured, codes = 0, codes[: -(-n_rows // QUAD) * QUAD]
    for start in range(0, len(screen.words), _PANELS):
        words, terms = screen.words[start : start + _PANELS], screen.terms[start:]
        bound_distances(codes, factors, words, terms, bounds, least, coming)
        for r in range(n_rows):
            i, known, own = numbers[r, 0], numbers[r, 1], bounds[r, : len(words)]
            rival, count = measure_survivors(
                rows[r],
                notes[r, 0],
                screen,
                start * PANEL,
                own,
                least[r],
                known,
                out.labels[i],
                out.errors[i],
            )
            notes[r, 1], n_measured = min(notes[r, 1], rival), n_measured + count
    for r in range(n_rows if len(out.rivals) else 0):
        square = notes[r, 1] * (1 - rounding_slack(screen.centres))
        out.rivals[numbers[r, 0]] = math.sqrt(max(square, 0.0))
    return n_measured


@kernel
def _screening_pass(
    slab: Slab,
    rows: Rows,
    screen: Screen,
    drifts: Array,
    scratch: _Tile,
    out: Nearest,
    counts: Array,
) -> None:
    tile, n_waiting, n_measured = part_of(scratch, slab.thread), 0, 0
    slack = 1 + rounding_slack(screen.centres)
    for i in range(slab.start, slab.stop):
        row = tile.rows[n_waiting]
        known = out.labels[i, 0] if len(drifts) else -1
        is_settled = False
        is_read = known < 0 or drifts[known] > 0
        if is_read:
            read_row(rows, i, row)
        if known < 0:
            for place in range(out.labels.shape[1]):
                out.labels[i, place], out.errors[i, place] = -1, math.inf
        else:
            if is_read:
                out.errors[i, 0] = squared_distance(row, screen.centres[known])
            is_settled = math.sqrt(out.errors[i, 0] * slack) < out.rivals[i]
        if not is_settled:
            if not is_read:
                read_row(rows, i, row)
            coding = encode(row, screen, 127, tile.codes[n_waiting])
            note_row(coding, tile.factors[n_waiting])
            tile.notes[n_waiting, 0], tile.notes[n_waiting, 1] = coding.square, math.inf
            tile.numbers[n_waiting, 0], tile.numbers[n_waiting, 1] = i, known
            n_waiting += 1
        if n_waiting == _TILE or (n_waiting and i + 1 == slab.stop):
            coming = rows.data[first_byte(rows, i + 1) :][: _TILE * rows.row_bytes]
            n_measured += _search_tile(screen, tile, n_waiting, coming, out)
            n_waiting = 0
    counts[slab.number] = n_measured


class ScreeningPass:
    """The pass for these rows' n nearest of some centres, (K, D), in the precision `dtype`.

    Codes are too coarse where the centres' spread dwarfs the distances between them. A few rows
    show whether bytes are, and if even float32 is, the pass `is_blunt`: right, but slow.
    """

    def __init__(self, centres: Array, dtype: DType, rows: Rows, n: int) -> None:
        self._n_features, self._centres = centres.shape[1], padded(centres, dtype)
        has_bytes = BYTE_PRODUCTS and _LEAST_BYTE_FEATURES <= self._n_features <= MOST_BYTE_FEATURES
        some = rows.only((_PROBED * rows.n_rows).astype(np.intp))
        for code_type in (np.int8, np.float32) if has_bytes else (np.float32,):
            self._encode(code_type)
            self.is_blunt = False
            if rows.n_rows >= 16 * _PROBED_ROWS:
                n_extra = (
                    self(some, Nearest.allocate(_PROBED_ROWS, n, dtype)) / _PROBED_ROWS - 2 * n
                )
                self.is_blunt = n_extra * (3000 + 4 * self._n_features) > centres.size + 10_000
            if not self.is_blunt:
                break

    def _drifts(self, earlier: Array) -> Array:
        """How far each centre has moved at most."""
        steps = self._centres[:, : self._n_features] - earlier.astype(
            self._centres.dtype, copy=False
        )
        squares = np.vecdot(steps, steps).astype(np.float64)
        return np.sqrt(squares * (1 + rounding_slack(steps)) + 1e-35 * steps.any(axis=1))

    def _lower_rivals(self, rows: Rows, out: Nearest, drifts: Array) -> None:
        """Allow for the centres' movement, most of which is often that of a few.

        Where those few would leave a row in doubt, it is cheaper to search them than to search all.
        See Kaukoranta, Fränti and Nevalainen (2000), "A fast exact GLA based on code vector
        activity detection".
        """
        slow = np.quantile(drifts, 1 - _FAST_FRACTION, method="higher")
        own, beyond_slow = drifts[out.labels[:, 0]], out.rivals - slow
        out.rivals[:] -= drifts.max()
        reach = np.sqrt(out.errors[:, 0]) + own
        saved = np.flatnonzero((own <= slow) & (out.rivals <= reach) & (reach < beyond_slow))
        if len(saved) >= _LEAST_SAVED_ROWS:
            fast = self._centres[drifts > slow, : self._n_features]
            squares = nearest_few(rows.only(saved), fast, 1, fast.dtype).errors[:, 0]
            squares = np.minimum(squares, np.finfo(fast.dtype).max) * (1 - rounding_slack(fast))
            out.rivals[saved] = np.minimum(beyond_slow[saved], np.sqrt(squares))

    def _encode(self, code_type: type) -> None:
        centres, size = self._centres, np.dtype(code_type).itemsize
        n_panels, n_words = -(-len(centres) // PANEL), -(-self._n_features * size // 4)
        reach = float(centres.max()) - float(centres.min())
        words = aligned((n_panels, n_words, PANEL), np.float32)
        terms = aligned((n_panels, 4, PANEL), np.float32)
        words[-1], terms[-1] = 0, 0
        terms[-1, 0] = np.inf  # for the lanes that have no centre
        scale = 1 / max(reach, math.sqrt(np.finfo(centres.dtype).tiny))
        self._screen = Screen(centres, middle_of(centres), scale, words, terms)
        self._code_type = code_type
        schedule = Schedule(n_panels, centres.size * MOVE_WORK)
        scratch = schedule.scratch(self._codes(1))
        schedule.run(_encode_centres, self._screen, scratch, words[..., None].view(code_type))

    def _codes(self, n_rows: int) -> Room:
        return Room((n_rows, -(-self._centres.shape[1] // 4) * 4), self._code_type, is_zeroed=True)

    def __call__(self, rows: Rows, out: Nearest, earlier: Array | None = None) -> int:
        """Return how many distances were measured.

        `out` may have each row's one nearest of some `earlier` centres. A row whose rivals must
        still be further is then not screened, nor even read if its own centre has not moved. That
        is the bound of Hamerly (2010), "Making k-means even faster".
        """
        drifts = np.empty(0) if earlier is None else self._drifts(earlier)
        if earlier is not None:
            self._lower_rivals(rows, out, drifts)
        screen, (_, width) = self._screen, self._centres.shape
        row_work = screen.words.size + (width + 100) * MOVE_WORK * out.labels.shape[1]
        schedule = Schedule(rows.n_rows, rows.n_rows * row_work)
        rooms = _Tile(
            rows=Room((_TILE, width), self._centres.dtype),
            codes=self._codes(_TILE),
            factors=Room((_TILE, 4), np.float32, is_zeroed=True),
            notes=Room((_TILE, 2)),
            numbers=Room((_TILE, 2), np.intp),
            bounds=Room((_TILE, _PANELS + 1, PANEL), np.float32),  # one spare, to part cache sets
            least=Room((_TILE, PANEL), np.float32),
        )
        counts = np.empty(schedule.n_slabs, np.intp)
        schedule.run(_screening_pass, rows, screen, drifts, schedule.scratch(rooms), out, counts)
        return int(counts.sum())


def nearest_few(rows: Rows, centres: Array, n: int, dtype: DType) -> Nearest:
    out = Nearest.allocate(rows.n_rows, n, dtype)
    ScreeningPass(centres, dtype, rows, n)(rows, out)
    return out
