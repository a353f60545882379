import math

import pytest

from memguard import MemGuardError
from memguard.forecast.hollow import cards
from memguard.forecast.hollow.allocators import CudaAllocator, replay
from memguard.forecast.hollow.loops import Activity, Call, Loop
from memguard.forecast.hollow.trace import EMPTY_CACHE, RESET_PEAKS, Trace

MIB = 2**20


def peaks(events, capacity=math.inf):
    return replay(events, CudaAllocator(capacity))


@pytest.mark.parametrize(
    ("size", "allocated", "reserved"),
    [
        (1, 512, 2 * MIB),
        (MIB + 1, MIB + 512, 20 * MIB),
        (10 * MIB + 1, 10 * MIB + 512, 12 * MIB),
        (11 * MIB, 12 * MIB, 12 * MIB),
    ],
)
def test_a_block_is_rounded_and_gets_the_segment_of_its_size(size, allocated, reserved):
    found = peaks([(0, size)])
    assert (found.allocated, found.reserved) == (allocated, reserved)


def test_the_cache_is_given_back_before_the_card_overflows():
    events = [(0, 100 * MIB), (0, 0), (1, 120 * MIB)]
    assert peaks(events).reserved == 220 * MIB
    assert (peaks(events, 150 * MIB).reserved, peaks(events, 150 * MIB).overflows) == (120 * MIB, False)
    assert peaks([*events[:2], (EMPTY_CACHE, 0), events[2]]).reserved == 120 * MIB


def test_a_small_block_keeps_a_whole_segment_from_being_given_back():
    assert peaks([(0, 100 * MIB), (0, 0), (1, 2 * MIB), (2, 120 * MIB)], 150 * MIB).overflows


def test_torchs_counters_start_again_at_a_reset_and_the_verdict_does_not():
    found = peaks([(0, 100 * MIB), (0, 0), (RESET_PEAKS, 0), (1, 20 * MIB)])
    assert (found.allocated, found.since_reset) == (100 * MIB, (20 * MIB, 100 * MIB))


def run_loop(turn, total, *, is_cut):
    activity, held = Activity(trace := Trace()), []
    loop = Loop(activity, total)
    for number in range(total):
        activity.calls.append(Call(1, 8, False))
        turn(trace.gpu, held, number)
        if is_cut and loop.is_steady_after_a_turn():
            loop.carry_to_the_end(total - loop.turns)
            break
    for block in held:
        trace.gpu.free(block)
    assert trace.gpu.held == 0
    return peaks(trace.gpu.events()), number + 1


def steady(log, held, number):
    log.borrow(30 * MIB)


def appends(log, held, number):
    log.borrow(30 * MIB)
    held.append(log.allocate(12 * MIB))


def concatenates(log, held, number):
    held.append(log.allocate((number + 1) * 12 * MIB))
    if number:
        log.free(held.pop(0))


@pytest.mark.parametrize("turn", [steady, appends, concatenates])
def test_a_loop_that_is_cut_short_has_the_peaks_of_the_whole(turn):
    (whole, _), (cut, turns) = (run_loop(turn, 200, is_cut=is_cut) for is_cut in (False, True))
    assert (cut.allocated, cut.reserved) == (whole.allocated, whole.reserved)
    assert turns <= 4


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("t4", "T4"),
        ("RTX3060", "RTX 3060"),
        ("NVIDIA A100-SXM4-80GB", "A100-80GB"),
        ("a100 40 GB", "A100-40GB"),
    ],
)
def test_a_card_is_known_by_the_names_that_people_and_drivers_use(given, name):
    assert cards.named(given).name == name


@pytest.mark.parametrize("given", ["A100", "RTX 3060 Ti", "", 4090])
def test_a_card_whose_memory_is_in_doubt_is_refused(given):
    with pytest.raises(MemGuardError, match="A100-40GB"):
        cards.named(given)
