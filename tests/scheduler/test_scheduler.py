"""The scheduler, the block pool and the encoder cache, driven with no model."""

import itertools
from dataclasses import dataclass

from hypothesis import given, settings
from hypothesis import strategies as st

from foveal.backends.ops import BLOCK_TOKENS, NULL_BLOCK
from foveal.scheduler.block_pool import BlockPool
from foveal.scheduler.kv_cache import peak_blocks
from foveal.scheduler.scheduler import Capacity, Scheduler
from foveal.scheduler.sequence import Sequence

MAX_LENGTH = 8 * BLOCK_TOKENS


@dataclass(frozen=True)
class MediaRange:
    key: str
    start: int
    end: int

    @property
    def num_embeddings(self):
        return self.end - self.start

    def run_across(self, cut):
        return range(self.start, self.end) if self.start < cut < self.end else range(0)


class Simulation:
    """Stands in for the engine. A KV slot holds the whole history that produced it."""

    def __init__(self, capacity):
        self.scheduler = Scheduler(capacity)
        self.slots = {}
        self.states = {0: None}  # So does a state.
        self.encoded = set()
        self.final_lengths = {}

    def add(self, sequence, new_tokens):
        self.final_lengths[sequence] = len(sequence.token_ids) + new_tokens
        self.scheduler.add(sequence)

    def end(self, sequence):
        del self.final_lengths[sequence]
        self.scheduler.remove(sequence)

    def step(self):
        scheduler, windows = self.scheduler, self.scheduler.capacity.windows
        batch = scheduler.schedule()
        self.encoded -= set(scheduler.images.take_dropped())
        most_tokens = scheduler.capacity.step_tokens + scheduler.capacity.two_way_tokens
        assert sum(count for _, count in batch) <= most_tokens
        assert len(batch) <= scheduler.capacity.sequences
        for sequence, count in batch:
            for position in range(sequence.num_computed, sequence.num_computed + count):
                assert all(
                    s.key in self.encoded for s in sequence.media if s.start <= position < s.end
                )
                for group in range(len(windows)):
                    self.slots[self.slot(sequence, group, position)] = self.history(
                        sequence, group, position
                    )
        for sequence, count in batch if scheduler.capacity.two_way_tokens else ():
            assert not any(s.run_across(sequence.num_computed + count) for s in sequence.media)
        for sequence, count in batch if scheduler.states else ():
            assert sequence.num_computed + count in sequence.saves
            for length, slot in sequence.saves.items():
                self.states[slot] = self.history(sequence, 0, length - 1)
        for sequence, _ in batch if scheduler.states else ():
            start = sequence.num_computed
            assert self.states[sequence.state] == (
                self.history(sequence, 0, start - 1) if start else None
            )
        for (sequence, count), (group, window) in itertools.product(batch, enumerate(windows)):
            oldest = max(0, sequence.num_computed + 1 - window) if window else 0
            for position in range(oldest, sequence.num_computed + count):
                assert self.slots[self.slot(sequence, group, position)] == self.history(
                    sequence, group, position
                )
            most = peak_blocks(MAX_LENGTH, [window], most_tokens)
            assert not window or len(set(sequence.tables[group]) - {NULL_BLOCK}) <= most
        for key in list(scheduler.images.pending)[:1]:
            self.encoded.add(key)
            scheduler.images.mark_encoded(key)
        scheduler.complete(batch)
        for sequence, _ in batch:
            if not sequence.num_pending:
                sequence.token_ids.append(0)
                if len(sequence.token_ids) == self.final_lengths[sequence]:
                    self.end(sequence)
        self.check_accounts()
        return batch

    def check_accounts(self):
        scheduler = self.scheduler
        held = {block for s in scheduler.running for table in s.tables for block in table} - {
            NULL_BLOCK
        }
        assert scheduler.pool.free == scheduler.capacity.blocks - len(held)
        assert not any(any(sequence.tables) or sequence.pinned for sequence in scheduler.waiting)
        assert {*scheduler.running, *scheduler.waiting} == self.final_lengths.keys()
        assert scheduler.images.size <= scheduler.capacity.embeddings or len(self.encoded) <= 1

    @staticmethod
    def slot(sequence, group, position):
        block = sequence.tables[group][position // BLOCK_TOKENS]
        assert block != NULL_BLOCK
        return block, position % BLOCK_TOKENS

    @staticmethod
    def history(sequence, group, position):
        images = [
            (media_range.key, media_range.start)
            for media_range in sequence.media
            if media_range.start <= position
        ]
        return group, sequence.salt, sequence.token_ids[: position + 1], images


@st.composite
def requests(draw):
    """Made of few distinct runs, so that prefixes and images are often shared."""
    ids, media = [], []
    for kind in draw(st.lists(st.sampled_from(["1", "2", "a", "b", "c"]), min_size=1, max_size=4)):
        if kind.isdigit():
            ids += [int(kind)] * draw(st.sampled_from([1, 16, 21]))
        else:
            size = 23 if kind == "c" else 10
            media.append(MediaRange(kind, len(ids), len(ids) + size))
            ids += [9] * size
    salt, priority = draw(st.sampled_from(["", "", "salt"])), draw(st.integers(0, 1))
    client = draw(st.sampled_from([0, 0, 0, 1, 2]))
    return ids, media, salt, priority, client, draw(st.booleans()), draw(st.integers(1, 36))


def capacity_of(windows, tokens, sequences, spare_blocks, spare_states, two_way, *rest):
    blocks = peak_blocks(MAX_LENGTH, windows, tokens + two_way) + spare_blocks
    is_hybrid = windows == (0,) and spare_states is not None
    states = 1 + 2 * sequences + spare_states if is_hybrid else 1
    return Capacity(tokens, min(tokens, sequences), blocks, *rest, windows, states, two_way)


capacities = st.builds(
    capacity_of,
    st.sampled_from([(0,), (0,), (20,), (17, 0), (1, 33, 0, 33)]),
    st.sampled_from([1, 5, 16, 40, 200]),
    st.integers(1, 6),
    st.integers(0, 6),
    st.sampled_from([None, 0, 2, 9]),
    st.sampled_from([0, 23]),
    st.sampled_from([5, 25, 100, 160]),
    st.sampled_from([True, True, False]),
)
actions = st.one_of(
    requests(),
    requests(),
    st.integers(1, 9),
    st.sampled_from(["abort", "reset", "fail", "roll back"]),
)


@settings(max_examples=600)
@given(capacities, st.lists(actions, min_size=6, max_size=25))
def test_every_request_ends_reads_its_own_history_and_leaks_nothing(capacity, script):
    simulation = Simulation(capacity)
    scheduler = simulation.scheduler
    for arrival, action in enumerate(script):
        if isinstance(action, tuple):
            ids, media, salt, priority, client, reads_cache, new_tokens = action
            sequence = Sequence(ids, media, salt, (priority, arrival), reads_cache, client=client)
            simulation.add(sequence, new_tokens)
        elif isinstance(action, int):
            for _ in range(action):
                simulation.step()
        elif action == "abort" and (live := list(simulation.final_lengths)):
            simulation.end(live[arrival % len(live)])
        elif action == "reset":
            scheduler.forget_prefixes()
            scheduler.images.drop_unpinned()
        elif action == "fail":
            scheduler.schedule()
            scheduler.restart(simulation.final_lengths)
            simulation.encoded.clear()
        elif action == "roll back":
            scheduler.schedule()
            scheduler.roll_back()
    for _ in range(len(script) * 2 * MAX_LENGTH):
        if simulation.final_lengths:
            simulation.step()
    assert not simulation.final_lengths
    assert sorted(scheduler.pool.allocate() for _ in range(capacity.blocks)) == [
        *range(capacity.blocks)
    ]
    assert not scheduler.states or scheduler.states.pool.free == capacity.states - 1
    scheduler.images.drop_unpinned()
    assert scheduler.images.size == 0


@given(
    st.lists(st.tuples(st.sampled_from(["new", "share", "release", "forget"]), st.integers(0, 5)))
)
def test_the_pool_never_hands_out_a_block_in_use_nor_shares_a_stale_one(script):
    pool, held, contents = BlockPool(4), [], {}
    for action, number in script:
        content = bytes([number])
        if action == "new" and pool.free:
            block = pool.allocate()
            assert block in range(4)
            assert block not in held
            held.append(block)
            contents[block] = content
            pool.publish(block, content)
        elif action == "share" and pool.holds(content):
            block = pool.share(content)
            assert contents[block] == content
            held.append(block)
        elif action == "release" and held:
            pool.release(held.pop(number % len(held)))
        elif action == "forget":
            pool.forget_contents()
            contents.clear()
        assert pool.free == 4 - len(set(held))


def test_the_pool_reuses_empty_blocks_then_touches_new_ones_then_evicts_the_oldest():
    pool = BlockPool(4)
    blocks = [pool.allocate() for _ in range(3)]
    pool.publish(0, b"old")
    pool.publish(1, b"new")
    for block in blocks:
        pool.release(block)
    assert [pool.allocate() for _ in range(3)] == [2, 3, 0]
    assert (pool.holds(b"old"), pool.share(b"new")) == (False, 1)


def test_prefill_and_decode_share_one_budget():
    simulation = Simulation(Capacity(step_tokens=10, sequences=4, blocks=20, embeddings=0))
    short, long = Sequence([1] * 3, order=(1,)), Sequence([2] * 30, order=(2,))
    simulation.add(short, 9)
    simulation.add(long, 9)
    assert simulation.step() == [(short, 3), (long, 7)]
    assert simulation.step() == [(short, 1), (long, 9)]


def test_an_earlier_prefill_leaves_a_later_decode_its_token():
    simulation = Simulation(Capacity(step_tokens=10, sequences=4, blocks=20, embeddings=99))
    image, text = (
        Sequence([9] * 40, [MediaRange("a", 0, 40)], order=(1,)),
        Sequence([2], order=(2,)),
    )
    simulation.add(image, 9)
    simulation.add(text, 9)
    assert simulation.step() == [(text, 1)]
    assert simulation.step() == [(image, 9), (text, 1)]


def test_equal_prompts_in_one_step_are_computed_once():
    simulation = Simulation(Capacity(step_tokens=99, sequences=4, blocks=20, embeddings=0))
    first, second = Sequence([1] * 35, order=(1,)), Sequence([1] * 35, order=(2,))
    simulation.add(first, 1)
    simulation.add(second, 1)
    assert simulation.step() == [(first, 35), (second, 3)]


def test_a_sequence_that_must_wait_does_not_adopt_its_prefix_at_every_step(monkeypatch):
    simulation = Simulation(Capacity(step_tokens=999, sequences=4, blocks=30, embeddings=0))
    first, second = Sequence([1] * 320, order=(1,)), Sequence([1] * 160 + [2] * 200, order=(2,))
    shares, share = [], BlockPool.share
    monkeypatch.setattr(BlockPool, "share", lambda *x: shares.append(x) or share(*x))
    simulation.add(first, 50)
    simulation.add(second, 1)
    for _ in range(50):
        assert [sequence for sequence, _ in simulation.step()] == [first]
    assert len(shares) == 10
    assert simulation.step() == [(second, 200)]


def test_it_is_admitted_once_another_has_computed_enough_of_its_prompt():
    simulation = Simulation(Capacity(step_tokens=40, sequences=4, blocks=14, embeddings=99))
    image = [MediaRange("a", 0, 10)]
    first, second = (Sequence([1] * 160, image, order=(n,)) for n in (1, 2))
    simulation.add(first, 30)
    simulation.add(second, 1)
    for _ in range(7):
        simulation.step()
    assert [*simulation.final_lengths] == [first]


def test_a_small_image_is_pinned_while_large_ones_wait_for_room():
    simulation = Simulation(Capacity(step_tokens=99, sequences=4, blocks=40, embeddings=160))
    for number, size in enumerate([120, 120, 10]):
        simulation.add(Sequence([9] * size, [MediaRange(str(number), 0, size)], order=(number,)), 1)
    simulation.scheduler.schedule()
    assert [*simulation.scheduler.images.pending] == ["0", "2"]


def add_all(simulation, client, count, new_tokens=1, priority=0):
    """Clients arrive in order of their numbers."""
    for place in range(count):
        simulation.add(Sequence([1], order=(priority, client, place), client=client), new_tokens)


def clients(simulation):
    return sorted(sequence.client for sequence, _ in simulation.step())


def test_a_list_gets_its_turns_among_requests_that_never_stop_coming():
    simulation, served = Simulation(Capacity(9, sequences=1, blocks=9, embeddings=0)), []
    add_all(simulation, 0, 4)
    for client in range(1, 9):
        add_all(simulation, client, 1)
        served += clients(simulation)
    assert served == [0, 1, 0, 2, 3, 0, 4, 5]


def test_clients_with_long_answers_come_to_equal_shares_and_keep_them():
    simulation = Simulation(Capacity(99, sequences=7, blocks=99, embeddings=0))
    for client, shares in enumerate([[0] * 7, [0] * 4 + [1] * 3, [0] * 3 + [1] * 2 + [2] * 2]):
        add_all(simulation, client, 20, new_tokens=99)
        assert [clients(simulation) for _ in range(20)][-10:] == [shares] * 10
    assert simulation.scheduler.preemptions == 3 + 2


def test_a_more_urgent_list_gives_way_to_nobody():
    simulation = Simulation(Capacity(99, sequences=3, blocks=99, embeddings=0))
    add_all(simulation, 0, 6, new_tokens=2, priority=-1)
    add_all(simulation, 1, 1)
    assert [clients(simulation) for _ in range(5)] == [[0, 0, 0]] * 4 + [[1]]
