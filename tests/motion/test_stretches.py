"""How a replayed loop recovers from overflows, with Python in the place of its graph."""

from types import SimpleNamespace

import pytest
import torch

from tripet.engine.loop import ReplayedLoop


class Shrinking:
    """A replayer and its slot, whose atoms gain a quarter more neighbours at each of the first twelve steps."""

    def __init__(self, most_room=100):
        self.steps, self.replays = torch.zeros(()), {}
        self.room, self.most_room, self.demand, self.replayed = 1, most_room, 0, 0

    def new_slot(self, _):
        return self

    def capture(self, _slot, request, _around):
        self.replays[request] = SimpleNamespace(graph=self)

    def replay(self):
        self.replayed += 1
        if (need := 1.25 ** min(int(self.steps), 12)) > self.room:
            self.demand, self.steps[...] = self.demand or need, -100
        self.steps += 1

    def grow(self):
        demand, self.demand = self.demand, 0
        if demand > self.most_room:
            raise MemoryError
        self.room = max(self.room, 1.1 * demand)
        return bool(demand)

    def loop(self):
        return ReplayedLoop(None, None, self, (), [self.steps], None, lambda work: work())


def test_a_burst_of_overflows_wastes_few_steps_and_then_whole_rounds_are_queued():
    engine = Shrinking()
    loop = engine.loop()
    for _ in range(5):
        loop.run(8)
    assert engine.steps == 40 and engine.replayed <= 40 + 2 * 12
    loop.start(8)
    assert engine.steps == 48


def test_steps_that_overflowed_are_undone_even_if_no_room_can_be_made():
    engine = Shrinking(most_room=2)
    with pytest.raises(MemoryError):
        engine.loop().run(8)
    assert engine.steps == 4
