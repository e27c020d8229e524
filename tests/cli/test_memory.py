import gc
import platform

import psutil
import pytest

from reflectgym.inference.cpu.memory import MOST_GROWTH, GrowthLimit, collection_paused, return_freed_memory


def test_collection_goes_on_after_a_pause_that_failed():
    with pytest.raises(KeyError), collection_paused():
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled()


def test_an_inner_pause_does_not_end_the_outer_one():
    with collection_paused():
        with collection_paused():
            pass
        assert not gc.isenabled()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap is tuned")
def test_gaps_in_the_heap_are_given_back_once_they_outgrow_an_update():
    def resident():
        return psutil.Process().memory_info().rss

    return_freed_memory()
    limit = GrowthLimit()
    limit.after_update()
    needed, blocks = resident(), []
    while resident() < 1.1 * MOST_GROWTH * needed:
        blocks += [b"x" * size for size in [100_000] * 200]
    blocks = blocks[::-50]  # The few that stay keep the heap from shrinking by itself.
    assert resident() > MOST_GROWTH * needed
    limit.after_update()
    assert resident() < 1.1 * needed
