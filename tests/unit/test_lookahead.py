import threading
from contextlib import closing
from types import SimpleNamespace

import pytest

from mindone_opensora.base.errors import UserError
from mindone_opensora.data.batching import MicroBatch
from mindone_opensora.training.lookahead import Lookahead


class Objective:
    def __init__(self, on_the_host, fails_at=None):
        self.prepares_on_the_host, self.fails_at = on_the_host, fails_at
        self.threads, self.done = set(), [threading.Event() for _ in range(3)]

    def prepare(self, batch, rng):
        self.threads.add(threading.current_thread())
        self.done[batch.micro.index].set()
        if batch.micro.index == self.fails_at:
            raise UserError("It cannot be prepared.")
        return {"noise": rng.random()}


def batches(lost=None):
    for index in range(3):
        if index == lost:
            raise UserError("It cannot be loaded.")
        yield SimpleNamespace(micro=MicroBatch(0, index, (1, 8, 8), (index,)))


def test_the_next_batch_is_prepared_unasked_and_gets_the_same_draws():
    ahead, in_turn = Objective(True), Objective(False)
    with closing(Lookahead(ahead, batches(), 0)) as early, closing(Lookahead(in_turn, batches(), 0)) as late:
        assert early.take().inputs == late.take().inputs
        assert ahead.done[1].wait(60) and not ahead.done[2].is_set() and not in_turn.done[1].is_set()
        assert [early.take().inputs for _ in range(2)] == [late.take().inputs for _ in range(2)]
    assert in_turn.threads == {threading.main_thread()} and threading.main_thread() not in ahead.threads


@pytest.mark.parametrize("on_the_host", [True, False])
@pytest.mark.parametrize("stage", ["loaded", "prepared"])
def test_a_failure_waits_for_its_turn(on_the_host, stage):
    objective = Objective(on_the_host, fails_at=1 if stage == "prepared" else None)
    with closing(Lookahead(objective, batches(lost=1 if stage == "loaded" else None), 0)) as lookahead:
        assert lookahead.take().batch.micro.index == 0
        assert f"cannot be {stage}" in str(lookahead.take())
