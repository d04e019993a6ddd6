"""For each strip, the few components that have any say in it, to which later passes keep.

That restricts q, so it is still EM on a lower bound: the sparse variant of Neal and Hinton (1998),
"A view of the EM algorithm that justifies incremental, sparse, and other variants". Sharing one
list among a strip of sorted rows is fastem's own.

Where a micro-kernel takes `listed`, None stands for every component, and is compiled apart.
"""

from typing import NamedTuple

import numpy as np

from fastem._kernels.runtime.compiler import inlined, micro_kernel
from fastem._kernels.runtime.simd import any_lane, fill, load, store, where
from fastem._typing import Array, Vector

_LONGEST = 512  # so that the lists take no more room as K grows


class Shortlists(NamedTuple):
    """The first pass scores every component, and writes the lists."""

    lists: Array  # (strips, …), each in rising order
    lengths: Array  # (strips,): 0 until the list is made, and −1 if it would be too long
    labels: Array  # (strips, lanes): each row's best component in the latest pass
    everyone: Array  # (K,)
    thresholds: Array  # (K,): a component is listed for a responsibility of more than this

    @classmethod
    def blank(cls, weights: Array, thresholds: Array) -> "Shortlists":
        """For the rows that have these `weights`, (strips, lanes)."""
        lists = np.empty((len(weights), min(len(thresholds), _LONGEST)), np.int32)
        lengths = np.zeros(len(weights), np.intp)
        everyone = np.arange(len(thresholds), dtype=np.int32)
        return cls(lists, lengths, np.zeros_like(weights), everyone, thresholds)


@inlined
def count_listed(listed: Array | None, n_components: int) -> int:
    if listed is None:
        return n_components
    return len(listed)


@inlined
def listed_at(listed: Array | None, index: int) -> int:
    if listed is None:
        return index
    return int(np.intp(listed[np.uintp(index)]))


@micro_kernel
def note_strip(shortlists: Shortlists, s: int, odds: Array, live: Array, scale: Vector) -> None:
    """Write its labels, and its list if it has none. Responsibilities are `odds` times `scale`."""
    own, length, labels = shortlists.lists[s], 0, fill(odds, 0)
    for index in range(len(live)):
        labels = where(load(odds, live[index]) == 1, np.intp(live[index]), labels)
    store(shortlists.labels, s, labels)
    if shortlists.lengths[s]:
        return
    for index in range(len(live)):
        k = live[index]
        own[min(length, len(own) - 1)] = k if length < len(own) else own[-1]
        length += any_lane(load(odds, k) * scale > shortlists.thresholds[k])
    shortlists.lengths[s] = length if 0 < length <= len(own) else -1
