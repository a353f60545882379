"""Work out what one batch, and the whole job, cost at any batch size."""

from __future__ import annotations

import itertools
import math
import statistics
from functools import cached_property, partial

import numpy as np

from memguard.core.units import MB
from memguard.forecast import curves
from memguard.mapping.call.compare import Dependence
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.profile.measurements import Device, Measurement, Profile, Series
from memguard.mapping.profile.tensors import MOST_GPU_SLACK

# The names in `Forecast.breakdown`. Users see them and the rules look them up, so they are spelled once.
DECODED_INPUT = "decoded input"
WORKING_MEMORY = "working memory"
PADDING = "padding"
WRITER_BUFFER = "writer buffer"
LEAK = "leak"
KEPT_OUTPUT = "output kept in RAM"
WORKER_COPIES = "per-worker copies"
FINGERPRINTING = "fingerprinting"

_SMALLEST_LEAK = 0.5 * MB  # in one sample; less may be the allocator's noise
# A leak's last gain, as a share of its first. State gets more leeway, since sets and dicts grow in leaps.
_STEADY, _STEADY_WITH_STATE = 0.7, 0.3
_STILL_LEAKING = 0.5  # of its early rate, over the later probes; a bounded cache has slowed by then

_FLUSH_COPIES = 3.0  # the results, Arrow's arrays of them, and those joined
_MOST_WRITE_COPIES = 20  # of a write's bytes, as when its int8 masks pass through int64 twice
# What malloc may keep. More would widen every range; less would leave real runs above theirs.
_FRAGMENTED_SHARE, _MOST_FRAGMENTED = 0.6, 100 * MB

_CLEAR_PADDING = 0.2  # of a batch's memory; less may be the noise between two probes
_CLEARLY_LONGER = 1.2  # one row than another; between closer lengths, padding would not show
_CLEARLY_COSTLIER = 1.15  # a row among long ones than among ordinary ones; less may be timing noise
_USUAL_MIX = 1.5  # times the mean row; a heavier batch is costly for its rows, and not for its padding
_LEAST_UNPADDED = 0.25  # of a padded row's cost, since some of it does not shrink with the length
_SORTED_PADDING = 1.15  # sorted batches still mix lengths, as far as the run lets them

_MOST_OFFSET = 2**31  # Arrow's offsets are signed 32-bit numbers
CUDA_CONTEXT = 400 * MB  # held on the device outside torch's counts; it varies with the card and driver
_CLEAR_SECONDS = 0.02  # between two probes; less is jitter, and gives no slope
_CLEARLY_WAITS = 0.5  # of a row's time
_FAR_LONGER = 3  # than the samples' mean; between closer sizes, a slope would be mostly noise


class Costs:
    """Carries a profile's points out to one process's RAM, time, output and GPU memory at any batch size."""

    def __init__(self, call: MapCall, profile: Profile) -> None:
        assert profile.worst and profile.sizes is not None
        self._call, self._profile, self._sizes = call, profile, profile.sizes

    @cached_property
    def leak(self) -> float:
        """Returns the bytes that stay behind after each row. A cache fills ever more slowly, and a leak does not."""
        plain = self._profile.long_runs or self._profile.plain
        gains = [later.kept - earlier.kept for earlier, later in itertools.pairwise(plain)]
        if len(gains) < 2 or min(gains) < _SMALLEST_LEAK or gains[-1] < self._steadiness * gains[0]:
            return 0.0
        rate = sum(gains) / (plain[-1].earlier_rows - plain[0].earlier_rows)
        if self._profile.traits.state:
            return rate
        last = self._profile.worst[0].points[-1]
        since = last.earlier_rows + last.rows - plain[-1].earlier_rows - plain[-1].rows
        return rate if since <= 0 or last.kept - plain[-1].kept > _STILL_LEAKING * rate * since else 0.0

    @property
    def _steadiness(self) -> float:
        return _STEADY_WITH_STATE if self._profile.traits.state else _STEADY

    def _peaks(self, series: Series) -> curves.Points:
        return [(p.rows, max(p.peak - self.leak * (p.earlier_rows + p.rows), 0)) for p in series.points]

    def ram(self, batch_size: int) -> float:
        """Returns the peak of the costliest batch, in a process that has done others before it."""
        return max(
            self._flush(batch_size), *(self._series_ram(series, batch_size) for series in self._profile.worst)
        )

    def _flush(self, batch_size: int) -> float:
        """Returns the RAM that a write takes.

        In a short probe, one row's working memory hides the copies that a per-row map's write makes.
        """
        last = max((series.points[-1] for series in self._profile.worst), key=lambda point: point.rows)
        if self._call.batch_size_argument == "batch_size" or last.rows >= batch_size or not last.output:
            return 0.0
        copies = min((last.peak - last.kept) / last.output, _FLUSH_COPIES)
        return self._floor + copies * (self.output_per_row(batch_size) - self.untouched_bytes()) * batch_size

    def _series_ram(self, series: Series, batch_size: int) -> float:
        peaks = self._peaks(series)
        if series.rows == 1:  # one row's spike, on top of a write buffer that is half full
            return peaks[0][1] + self.output_per_row(batch_size) * (batch_size - 1) / 2
        # A function that sees one row at a time has no cost in the square of the rows, so a bend is noise.
        extend = partial(curves.extend, peaks, may_bend=self._call.batched)
        as_written = extend(series.rows)
        if batch_size >= self._call.batch_size:
            return extend(self._rows_in(series, batch_size))
        found = extend(batch_size)
        if self.pads or not series.mean:
            return found
        # A small batch can be made of long rows alone, where a large one cannot.
        heaviest = curves.by_batch_size(self._sizes.heaviest_mean, batch_size) * batch_size
        mean_of_others = (heaviest - series.longest) / max(batch_size - 1, 1)
        crowded = extend(round(batch_size * max(mean_of_others / series.mean, 1)))
        return min(crowded, max(as_written, found))

    def _rows_in(self, series: Series, batch_size: int) -> int:
        """Returns the rows that a series stands for.

        As written, a series stands for its real batch, which may be a short last one.
        """
        return batch_size if batch_size > self._call.batch_size else min(batch_size, series.rows)

    def _costliest(self, batch_size: int) -> Series:
        return max(self._profile.worst, key=lambda series: self._series_ram(series, batch_size))

    @property
    def _floor(self) -> float:
        """Returns the RAM that stays once the function has run, for imports and loaded models."""
        plain = self._profile.plain
        return max(plain[0].kept - self.leak * (plain[0].earlier_rows + plain[0].rows), 0) if plain else 0.0

    def spike(self) -> float:
        """Returns what the longest row costs on its own, beyond an ordinary one."""
        ordinary = min((point.peak for point in self._profile.plain), default=0)
        firsts = [self._peaks(series)[0] for series in self._profile.worst]
        return max((peak - ordinary for rows, peak in firsts if rows == 1), default=0)

    def reach(self, batch_size: int) -> float:
        """Returns how many times larger than the largest probe this batch is."""
        series = self._costliest(batch_size)
        return max(self._rows_in(series, batch_size) / series.points[-1].rows, 1.0)

    def fragmentation(self, batch_size: int) -> float:
        """Returns what malloc may keep of freed blocks under 32 MB. The probes turn that off, in order to scale."""
        return min(_FRAGMENTED_SHARE * max(self.ram(batch_size) - self._floor, 0), _MOST_FRAGMENTED)

    @cached_property
    def pads(self) -> bool:
        """Returns whether a row costs more for sharing a batch with a long one."""
        return self.padding_share > _CLEAR_PADDING

    @property
    def _is_never_padded(self) -> bool:
        """Returns whether it only calls a tokenizer that is not asked to pad, and its rows are the same in any batch."""
        profile = self._profile
        calls = profile.observed.calls
        unpadded = all(
            seen.kind == "text" and seen.arguments.get("padding") in (None, False, "do_not_pad")
            for seen in calls
        )
        return (
            bool(calls)
            and unpadded
            and not profile.traits.weights
            and profile.dependence is not Dependence.PADDING
        )

    @cached_property
    def padding_share(self) -> float:
        series, plain = self._profile.worst[0], self._profile.plain
        if not self._call.batched or not plain or len(series.points) < 2 or not plain[-1].longest:
            return 0.0
        if series.longest < _CLEARLY_LONGER * self._sizes.mean or self._is_never_padded:
            return 0.0
        among_long = curves.slope(self._peaks(series))
        ordinary = (plain[-1].peak - plain[-1].kept) / plain[-1].rows
        if self._profile.dependent_columns:
            ordinary = min(ordinary, among_long) * self._sizes.mean / plain[-1].longest
        return max(1 - ordinary / among_long, 0) if among_long > 0 else 0.0

    def breakdown(self, batch_size: int) -> dict[str, float]:
        """Divides `ram` by where it goes. The division is an estimate; the sum is what was measured."""
        total = self.ram(batch_size)
        series = self._costliest(batch_size)
        last = series.points[-1]
        if self._call.batched or self._call.kind == "filter":
            writing = 1 - min(last.in_function / last.peak, 1) if last.peak > 0 and self._call.batched else 0
            buffer = total * writing
            decoded = min(series.mean * batch_size, total - buffer)
        else:
            buffer = min(total - min(self.ram(1), total), self._most_buffered(last, batch_size))
            decoded = min(series.longest, total - buffer)
        padding = min(self.padding_share * (total - self._floor), total - decoded) if self.pads else 0.0
        buffer = min(buffer, total - decoded - padding)
        working = total - decoded - padding - buffer
        return {
            DECODED_INPUT: decoded,
            WORKING_MEMORY: working,
            PADDING: padding,
            WRITER_BUFFER: buffer,
        }

    def _most_buffered(self, point: Measurement, batch_size: int) -> float:
        """Returns what waiting results and their write can take. More than that was one row's own spike."""
        if point.before_write is None:
            return math.inf
        return (max(point.before_write, 0) + _MOST_WRITE_COPIES * point.output) * max(
            batch_size / point.rows, 1
        )

    def _per_row(self, batch_size: int, figure: str) -> float:
        """Returns an average row's "seconds" or "output". If rows are padded, it follows the longest of the batch."""
        call, profile, sizes = self._call, self._profile, self._sizes
        ordinary = self._sampled(figure) if self.pads else self._by_size(figure)[0]
        by_longest = {statistics.median(point.longest for point in self._ordinary): ordinary}
        for series in (profile.typical, profile.worst[0]) if call.batched else ():
            if series is None or len(series.points) < 2 or not series.longest:
                continue
            if figure == "seconds" and series.points[-1].seconds - series.points[0].seconds < _CLEAR_SECONDS:
                continue
            if series.rows == call.rows == batch_size:
                return _over_the_batch(series, figure)  # the job is this one batch
            mean_of_others = (series.mean * series.rows - series.longest) / (series.rows - 1)
            is_longer = series.longest > _CLEARLY_LONGER * max(by_longest)
            if is_longer and mean_of_others < _USUAL_MIX * sizes.mean and not self._is_never_padded:
                by_longest[series.longest] = max(_over_the_batch(series, figure), ordinary)
        longest = curves.by_batch_size(sizes.mean_longest, batch_size)
        if longest < min(by_longest) and self.pads:
            return ordinary * max(longest / min(by_longest), _LEAST_UNPADDED)
        if max(by_longest.values()) < _CLEARLY_COSTLIER * ordinary:
            return ordinary
        return float(np.interp(longest, list(by_longest), list(by_longest.values())))

    @property
    def _ordinary(self) -> tuple[Measurement, ...]:
        return self._profile.plain or self._profile.worst[0].points[-1:]

    def _sampled(self, figure: str) -> float:
        """Returns an ordinary row's figure.

        A probe's own cost and other programs only add to a time, so the long sample bounds the short ones.
        """
        usual = float(statistics.median(getattr(point, figure) / point.rows for point in self._ordinary))
        long_sample = self._profile.long_sample
        return min(usual, long_sample.seconds or usual) if long_sample and figure == "seconds" else usual

    @property
    def function_share(self) -> float:
        """Returns the share of a row's time that is the function's, with its decoding. The rest is datasets' own."""
        best = self._profile.long_sample or self._ordinary[-1]
        return best.function_share

    def output_per_row(self, batch_size: int) -> float:
        alone, written = self._profile.one_by_one, self._call.batch_size
        if alone is None or batch_size >= written or self._profile.dependence is not Dependence.PADDING:
            return self._per_row(batch_size, "output")
        # A row is padded to the longest of its batch, and alone to nothing.
        now, before = (curves.by_batch_size(self._sizes.mean_longest, size) for size in (batch_size, written))
        return float(
            np.interp(now, [self._sizes.mean, before], [alone.output, self._per_row(written, "output")])
        )

    @cached_property
    def _points(self) -> list[Measurement]:
        return [*self._profile.plain, *(point for series in self._profile.worst for point in series.points)]

    @property
    def keeps_rows(self) -> bool:
        return all(point.keeps_rows for point in self._points)

    def untouched_bytes(self) -> float:
        """Returns a row's bytes in the columns that every probe left as they were."""
        names = set.intersection(*(set(point.untouched) for point in self._points))
        usual = self._profile.plain or self._points
        return statistics.median(sum(point.untouched[name] for name in names) / point.rows for point in usual)

    @cached_property
    def waiting(self) -> float:
        """Returns the share of a row's time that needs no CPU. Only a clear share counts, since clocks are noisy."""
        plain = self._profile.plain
        clearly = plain and min(point.waiting * point.function_share for point in plain) > _CLEARLY_WAITS
        return statistics.median(point.waiting for point in plain) if clearly else 0.0

    @cached_property
    def size_share(self) -> float:
        """Returns the share of an average row's time that follows its size."""
        ordinary, a_byte = self._by_size("seconds")
        return min(a_byte * self._sizes.mean / ordinary, 1) if ordinary else 0.0

    def _by_size(self, figure: str) -> tuple[float, float]:
        """Returns the figure of the average row, and of each byte more. A small sample misses a heavy tail."""
        usual, mean = self._sampled(figure), self._sizes.mean
        sampled_mean = statistics.median(point.mean for point in self._ordinary)
        longest = self._profile.worst[0].points[0]
        if longest.rows > 1 or longest.longest < _FAR_LONGER * sampled_mean or not sampled_mean:
            return usual, 0.0
        # The cost of a lone call is no part of the row's, and nor is anything past its share by size.
        alone = getattr(self._profile.lone, figure, usual)
        a_byte = max(getattr(longest, figure) - max(alone, usual), 0) / (longest.longest - sampled_mean)
        least = usual * min(mean / sampled_mean, 1)
        return max(usual + a_byte * (mean - sampled_mean), least), a_byte

    def seconds_per_sorted_row(self) -> float:
        """Returns a row's time in a batch of rows of about its own length."""
        if (alike := self._profile.alike) is not None:
            return alike.seconds / alike.rows
        seconds, lone, plain = self.seconds_per_row(1), self._profile.lone, self._profile.plain
        # The samples may be padded, and a lone row is not.
        if lone is not None and plain and plain[-1].longest > _CLEARLY_LONGER * lone.longest:
            seconds = min(seconds, lone.seconds)
        return _SORTED_PADDING * seconds

    def seconds_per_row(self, batch_size: int) -> float:
        """Returns a row's time on one thread."""
        return self._per_row(batch_size, "seconds")

    @cached_property
    def call_seconds(self) -> float:
        """Returns what a call of the function takes, whatever its rows."""
        lone = self._profile.lone or self._profile.worst[0].points[0]
        inside = lone.seconds * lone.function_share
        return max(inside - self.seconds_per_row(1) * self.function_share, 0)

    def seconds_per_plain_row(self, batch_size: int) -> float:
        """Returns a row's time with datasets' own cost for each batch, if batches are smaller than the probes'."""
        seconds = self.seconds_per_row(batch_size)
        alone, plain = self._profile.one_by_one, self._profile.plain
        if alone is None or not plain or batch_size >= (probed := plain[-1].rows):
            return seconds
        a_batch = max(alone.seconds - self.seconds_per_row(1), 0) / (1 - 1 / probed)
        return seconds + a_batch * (1 / batch_size - 1 / probed)

    def overflows(self, batch_size: int, margin: float = 1.0) -> bool:
        """Returns whether one write would hold more than Arrow's 32-bit offsets can point to."""
        return self.largest_offset(batch_size) * margin >= _MOST_OFFSET

    def largest_offset(self, batch_size: int) -> float:
        """Returns the bytes of text or the items of a list in one write, whichever column has more."""
        return max(
            curves.extend(
                [(p.rows, p.largest_offset) for p in series.points], self._rows_in(series, batch_size)
            )
            for series in self._profile.worst
        )

    def gpu(self, batch_size: int, device: Device | None = None) -> float | None:
        """Returns all that one process would hold on a GPU, weights included.

        By default, that is the device that sets the batch.
        """
        profile, rows = self._profile, batch_size if self._call.batched else 1
        if profile.devices:
            index = (device or profile.devices[0]).index
            return max(_reserved(series, index, self._rows_in(series, rows)) for series in profile.worst)
        if profile.tensors is not None:
            return curves.extend([(p.rows, p.gpu_allocated) for p in profile.tensors.points], rows)
        return None

    def padded_shape(self, batch_size: int) -> tuple[int, ...]:
        """Returns the shape of the model's input in the costliest batch. It is empty if its first axis is not the rows."""
        series = self._profile.tensors or self._profile.worst[0]
        last = series.points[-1]
        if not self._call.batched:
            return last.model_input
        is_by_row = last.model_input[:1] == (last.rows,)
        return (min(batch_size, series.rows), *last.model_input[1:]) if is_by_row else ()


def _over_the_batch(series: Series, figure: str) -> float:
    """Carries a figure out to the series' real batch, and returns each row's share."""
    first, last = series.points[0], series.points[-1]
    added = max(getattr(last, figure) - getattr(first, figure), 0) / (last.rows - first.rows)
    return float(getattr(last, figure) + added * (series.rows - last.rows)) / series.rows


def _reserved(series: Series, device: int, rows: int) -> float:
    peaks = [(point.rows, *point.devices.get(device, (0, 0))) for point in series.points]
    (_, first_allocated, first_reserved), (_, last_allocated, last_reserved) = peaks[0], peaks[-1]
    allocated = curves.extend([peak[:2] for peak in peaks], rows)
    # The allocator's slack on the activations grows with them; that on the weights does not.
    spread = last_allocated - first_allocated
    slack = min(max((last_reserved - first_reserved) / spread, 1), MOST_GPU_SLACK) if spread > 0 else 1
    return first_reserved + slack * (allocated - first_allocated)
