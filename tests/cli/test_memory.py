import gc

import pytest

from reflectgym.experiment.memory import collection_paused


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
