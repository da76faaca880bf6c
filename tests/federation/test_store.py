import resource

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedens.errors import InputError, RunError
from fedens.federation.workers.store import StateStore

CLIENTS = 5
EVERYONE = np.arange(CLIENTS)
calls = st.lists(st.tuples(st.sets(st.sampled_from(range(CLIENTS)), min_size=1), st.booleans()))


@pytest.mark.parametrize("memory", [0, 2**20])
@settings(derandomize=True, deadline=None, max_examples=40)
@given(calls)
def test_state_changes_only_when_a_call_is_accepted(memory, calls):
    store = StateStore({"count": torch.ones(2), "kept": torch.tensor(7.0)}, CLIENTS, memory)
    expected = torch.ones(CLIENTS, 2)
    for number, (clients, accepted) in enumerate(calls):
        positions = np.array(sorted(clients))
        store.begin(str(number), positions)
        store.write(positions, {"count": store.read(positions)["count"] + number})
        assert torch.equal(store.read(EVERYONE)["count"], expected)
        store.settle(str(number) if accepted else "an earlier call")
        expected[positions] += number * accepted

    copy = StateStore({"count": torch.ones(2), "kept": torch.tensor(7.0)}, CLIENTS, memory)
    copy.restore(EVERYONE, {"count": torch.zeros(CLIENTS, 2)})
    copy.clear()
    for piece in np.array_split(store.trained(), 2):
        copy.restore(piece, store.read(piece))
    for each in (store, copy):
        assert torch.equal(each.read(EVERYONE)["count"], expected)
        assert (each.read(EVERYONE)["kept"] == 7).all()


def test_state_that_was_not_declared_is_refused():
    store = StateStore({"count": torch.ones(2)}, CLIENTS, 2**20)
    store.begin("call", EVERYONE)
    with pytest.raises(InputError, match="Declare each entry"):
        store.write(EVERYONE, {"other": torch.ones(CLIENTS, 2)})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.int64])
def test_any_type_and_order_of_rows_comes_back_from_the_disk(dtype):
    store = StateStore({"own": torch.ones(2, 3, dtype=dtype), "none": torch.ones(0)}, CLIENTS, 0)
    rows = (torch.arange(18).view(3, 3, 2) % 5).to(dtype).mT
    store.restore(np.array([4, 0, 1]), {"own": rows})
    expected = torch.cat([rows, torch.ones(1, 2, 3, dtype=dtype)])[[3, 0, 1, 3, 2, 1, 0]]
    assert torch.equal(store.read(np.array([2, 4, 0, 3, 1, 0, 4]))["own"], expected)
    assert store.read(EVERYONE[:0])["own"].shape == (0, 2, 3)


def test_a_disk_that_fills_up_later_is_named():
    store = StateStore({"count": torch.ones(1000)}, CLIENTS, 0)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(RunError, match="TMPDIR"):
            store.restore(EVERYONE, {"count": torch.ones(CLIENTS, 1000)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_state_too_large_for_the_disk_is_refused():
    with pytest.raises(RunError, match="TMPDIR"):
        StateStore({"count": torch.ones(1000)}, CLIENTS, 0).require_room(10**15)
