"""Replay a log through CUDA's caching allocator, or through glibc's malloc."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterable
from dataclasses import dataclass

from memguard.forecast.hollow.trace import EMPTY_CACHE, MARK, RESET_PEAKS

# The defaults of torch's c10/core/AllocatorConfig.h.
_MIB = 2**20
ROUNDING = 512
_LARGEST_SMALL, _SMALL_SEGMENT = _MIB, 2 * _MIB
_SMALLEST_ALONE, _SHARED_SEGMENT, _SEGMENT_ROUNDING = 10 * _MIB, 20 * _MIB, 2 * _MIB
# glibc maps a block of its own above a threshold, which rises to each such block that is freed, up to a limit.
_FIRST_THRESHOLD, _LAST_THRESHOLD = 128 * 1024, 32 * _MIB
# posix_memalign asks for this much more, so a tensor does not fit the hole of its own size.
_ROOM_TO_ALIGN = 96
_ENDLESS = 2**60


@dataclass(frozen=True)
class Peaks:
    allocated: int = 0
    reserved: int = 0
    position: int = 0  # of the event at which the most was allocated
    mark: int | None = None  # the latest before that
    overflows: bool = False
    since_reset: tuple[int, int] = (0, 0)  # allocated and reserved, as torch's own counters would end


class _Block:
    __slots__ = ("address", "after", "before", "is_free", "pool", "size")

    def __init__(self, pool: _Pool, address: int, size: int) -> None:
        self.pool, self.address, self.size, self.is_free = pool, address, size, False
        self.before: _Block | None = None
        self.after: _Block | None = None


class _Pool:
    """A pool holds free blocks, which are chosen by best fit and merge with their free neighbours."""

    def __init__(self, smallest_rest: int) -> None:
        self._smallest_rest = smallest_rest
        self._free: list[tuple[int, int, _Block]] = []
        self._may_have_whole = False

    def best_fit(self, size: int) -> _Block | None:
        place = bisect_left(self._free, (size,))
        return self._free.pop(place)[2] if place < len(self._free) else None

    def cut(self, block: _Block, size: int) -> None:
        block.is_free = False
        if block.size - size >= self._smallest_rest:
            rest = _Block(self, block.address + size, block.size - size)
            rest.before, rest.after = block, block.after
            if block.after is not None:
                block.after.before = rest
            block.after, block.size = rest, size
            self._add(rest)

    def give_back(self, block: _Block) -> None:
        if block.after is not None and block.after.is_free:
            self._join(block, self._remove(block.after))
        if block.before is not None and block.before.is_free:
            block, later = self._remove(block.before), block
            self._join(block, later)
        self._add(block)

    def release_whole_segments(self) -> int:
        if not self._may_have_whole:
            return 0
        self._may_have_whole = False
        before = sum(size for size, _, _ in self._free)
        self._free = [entry for entry in self._free if entry[2].before or entry[2].after]
        return before - sum(size for size, _, _ in self._free)

    def _add(self, block: _Block) -> None:
        block.is_free = True
        self._may_have_whole |= block.before is None and block.after is None
        insort(self._free, (block.size, block.address, block))

    def _remove(self, block: _Block) -> _Block:
        return self._free.pop(bisect_left(self._free, (block.size, block.address)))[2]

    @staticmethod
    def _join(first: _Block, second: _Block) -> None:
        first.size += second.size
        first.after = second.after
        if second.after is not None:
            second.after.before = first


class Allocator:
    def __init__(self) -> None:
        self.allocated = self.reserved = 0
        self.overflows = False

    def allocate(self, number: int, size: int) -> None:
        raise NotImplementedError

    def free(self, number: int) -> None:
        raise NotImplementedError

    def empty_cache(self) -> None:
        """Only CUDA's allocator has one."""


class CudaAllocator(Allocator):
    """This is torch's, with its default settings and one stream. Past `capacity` it notes the overflow, and goes on."""

    def __init__(self, capacity: float) -> None:
        super().__init__()
        self._capacity = capacity
        self._small, self._large = _Pool(ROUNDING), _Pool(_LARGEST_SMALL + 1)
        self._blocks: dict[int, _Block] = {}
        self._lowest = _ENDLESS  # the driver hands out addresses downwards, and they settle ties of size

    def allocate(self, number: int, size: int) -> None:
        size = rounded(size, ROUNDING)
        pool = self._small if size <= _LARGEST_SMALL else self._large
        block = self._blocks[number] = pool.best_fit(size) or self._new_segment(pool, size)
        pool.cut(block, size)
        self.allocated += block.size

    def _new_segment(self, pool: _Pool, size: int) -> _Block:
        if pool is self._small:
            size = _SMALL_SEGMENT
        else:
            size = _SHARED_SEGMENT if size < _SMALLEST_ALONE else rounded(size, _SEGMENT_ROUNDING)
        if self.reserved + size > self._capacity:
            self.empty_cache()
            self.overflows |= self.reserved + size > self._capacity
        self.reserved += size
        self._lowest -= size
        return _Block(pool, self._lowest, size)

    def free(self, number: int) -> None:
        block = self._blocks.pop(number)
        self.allocated -= block.size
        block.pool.give_back(block)

    def empty_cache(self) -> None:
        self.reserved -= self._small.release_whole_segments() + self._large.release_whole_segments()


class Malloc(Allocator):
    """This is glibc's, whose heap stays resident up to the highest address that it has used."""

    def __init__(self) -> None:
        super().__init__()
        self._heap, self._top, self._threshold = _Pool(1), 0, _FIRST_THRESHOLD
        self._heap.give_back(_Block(self._heap, 0, _ENDLESS))
        self._blocks: dict[int, _Block | int] = {}

    def allocate(self, number: int, size: int) -> None:
        self.allocated += size
        block = self._heap.best_fit(size + _ROOM_TO_ALIGN)
        assert block is not None
        growth = max(block.address + size - self._top, 0)
        if growth and size >= self._threshold:
            self._heap.give_back(block)
            self._blocks[number] = size
            self.reserved += size
        else:
            self._heap.cut(block, size)
            self._blocks[number] = block
            self._top += growth
            self.reserved += growth

    def free(self, number: int) -> None:
        block = self._blocks.pop(number)
        if isinstance(block, int):
            self.allocated -= block
            self.reserved -= block
            if block <= _LAST_THRESHOLD:
                self._threshold = max(self._threshold, block + 1)
        else:
            self.allocated -= block.size
            self._heap.give_back(block)


def rounded(size: int, step: int) -> int:
    return -(-size // step) * step


def replay(events: Iterable[tuple[int, int]], allocator: Allocator) -> Peaks:
    allocated = reserved = lately_allocated = lately_reserved = peak_position = 0
    mark = peak_mark = None
    for position, (number, size) in enumerate(events):
        if number == MARK:
            mark = size
        elif number == EMPTY_CACHE:
            allocator.empty_cache()
        elif number == RESET_PEAKS:
            lately_allocated, lately_reserved = allocator.allocated, allocator.reserved
        elif size == 0:
            allocator.free(number)
        else:
            allocator.allocate(number, size)
            if allocator.allocated > lately_allocated:
                lately_allocated = allocator.allocated
                if lately_allocated > allocated:
                    allocated, peak_position, peak_mark = lately_allocated, position, mark
            if allocator.reserved > lately_reserved:
                lately_reserved = allocator.reserved
                reserved = max(reserved, lately_reserved)
    lately = (lately_allocated, lately_reserved)
    return Peaks(allocated, reserved, peak_position, peak_mark, allocator.overflows, lately)
