import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ds4jax.experts.link import allocate, link_to
from pallas_kernels.paging import (
    await_answers,
    board,
    collect_job,
    fetch,
    fetch_ahead,
    jobs,
    locate,
    pick_guesses,
    place,
    submit_job,
)
from pallas_kernels.paging.directory import (
    CANDIDATES,
    EMPTY,
    RESERVED,
    TALLY_SIZE,
    WAITED,
    Directory,
    Guess,
    Landed,
    Split,
)
from pallas_kernels.paging.fetch_gpu import AHEAD_BLOCKS, TILE_WORDS
from pallas_kernels.paging.place_gpu import RUN, TURNS
from pallas_kernels.paging.reference import read
from pallas_kernels.simt import THREADS, remote
from pallas_kernels.simt.remote import address_of, lead
from tests.kernel_cases import ON_GPU, on_kernels

DECAYS = (0.5, 0.75)


def directory_of(owners, uses):
    return jax.device_put(Directory.of(np.array(owners, np.int32), np.array([uses, uses], np.float32)))


def reference_place(directory, row, chosen):
    return place(directory, np.int32(row), np.array(chosen, np.int32), decays=DECAYS, backend="reference")


def test_empty_slots_go_first_then_the_least_used_and_never_a_chosen_or_reserved_one():
    directory = directory_of([0, 1, 4, EMPTY, RESERVED], [[2, 1, 0, 0], [0, 0, 8, 0]])
    after, slots, moves = reference_place(directory, 1, [[3, 0], [2, -1]])
    assert slots.tolist() == [[1, 2], [3, -1]]
    assert moves[:3].tolist() == [[2, 1], [6, 3], [7, 1]]
    assert after.owners.tolist() == [0, 7, 4, 6, RESERVED]
    assert after.slots.tolist() == [[0, -1, -1, -1], [2, -1, 3, 1]]
    np.testing.assert_allclose(
        after.uses[:, 1], np.array([[0, 0, 4, 0], [0, 0, 6, 0]]) + np.array([2, 0, 2, 2]) / 3, 1e-6
    )
    np.testing.assert_array_equal(after.uses[:, 0], directory.uses[:, 0])


def test_experts_for_which_no_slot_is_left_get_none():
    _, slots, moves = reference_place(directory_of([2, EMPTY], [[0, 0, 0, 0]]), 0, [[3, 2, 1]])
    assert (slots.tolist(), moves[:2].tolist()) == ([[-1, 0, 1]], [[1, 1], [1, 1]])


@pytest.mark.parametrize(
    ("rows", "experts", "capacity", "tokens", "active"),
    [
        (2, 5, 1, 1, 3),
        (3, THREADS + 1, THREADS, 2, 6),
        (5, 2 * THREADS, RUN * THREADS + 1, 1, 6),
        (2, 9, 12, RUN * THREADS + 1, 1),
    ],
)
def test_place_matches_its_reference(rows, experts, capacity, tokens, active):
    rng = np.random.default_rng(capacity)
    owners = rng.permutation(rows * experts)[:capacity]
    owners[1:3] = (EMPTY, RESERVED)[: capacity - 1]
    directory = directory_of(owners, rng.integers(0, 4, (rows, experts)) / 3)
    for row, nothing in ((rows - 1, False), (0, False), (0, True)):
        chosen = np.full((tokens, active), -1) if nothing else rng.integers(-1, experts, (tokens, active))
        chosen[-1, -1] = -1 if nothing else experts - 1
        want, want_slots, want_moves = reference_place(directory, row, chosen)
        got, slots, moves = on_kernels(place, directory, np.int32(row), chosen.astype(np.int32), decays=DECAYS)
        count = 1 + want_moves[0, 0]
        for a, b in zip((*got[:2], slots, moves[:count]), (*want[:2], want_slots, want_moves[:count]), strict=True):
            np.testing.assert_array_equal(a, b)
        np.testing.assert_allclose(got.uses, want.uses, rtol=1e-6)
        directory = want


@pytest.mark.parametrize("misses", [TURNS, TURNS + 1])
def test_the_least_used_slots_may_all_be_one_threads(misses):
    capacity = (TURNS + 1) * THREADS + 1
    uses = np.ones((2, capacity))
    uses[0, ::THREADS] = np.linspace(0.9, 0.1, TURNS + 2)
    chosen = np.where(np.arange(TURNS + 1) < misses, np.arange(TURNS + 1), -1).astype(np.int32)[None]
    slots = on_kernels(place, directory_of(range(capacity), uses), np.int32(1), chosen, decays=DECAYS)[1]
    assert slots[0, :misses].tolist() == list(range(capacity - 1, 0, -THREADS))[:misses]


def test_the_first_expert_of_all_can_be_evicted():
    directory, chosen = directory_of([0], np.zeros((2, 5))), np.array([[2, -1, 2]], np.int32)
    after, slots, _ = on_kernels(place, directory, np.int32(1), chosen, decays=DECAYS)
    assert (after.slots.tolist(), slots.tolist()) == ([[-1] * 5, [-1, -1, 0, -1, -1]], [[0, -1, 0]])


class Host:
    """Pinned records, and a board that names those of the `listed` keys."""

    def __init__(self, count, words, listed, posted=0):
        self.link, self.keys = link_to(jax.devices()[0]), count
        self.records, memory = allocate(count, words), allocate(1, board.words(count))[0]
        self.records[...] = np.random.default_rng(0).integers(0, 2**31, (count, words), np.int32)
        for pinned in self.records, memory:
            self.link.register(pinned)
        self.board, self.address = board.Board.of(memory), address_of(memory)
        self.board.flags[[board.ANSWERED, board.POSTED]] = posted
        for key in listed:
            self.board.addresses[key, :2] = address_of(self.records[key])

    def locate(self, run, moves, **options):
        return np.asarray(run(locate, moves, self.address, moves, keys=self.keys, **options))


def on_references(operation, *args, **options):
    return jax.block_until_ready(operation(*args, **options, backend="reference"))


BOTH = pytest.mark.parametrize("run", [on_kernels, on_references])
MOVES = np.array([[2, 9], [4, 0], [3, 2], [1, 1]], np.int32)


@BOTH
@pytest.mark.parametrize("count", [1, THREADS, THREADS + 1])
def test_locate_gives_each_moves_address_or_zero(run, count):
    host, keys = Host(THREADS + 2, 4, range(1, THREADS + 2, 2)), np.arange(THREADS + 1)[::-1] + 1
    moves = np.int32([[count, 0], *([key, 0] for key in keys)])
    np.testing.assert_array_equal(host.locate(run, moves)[1 : 1 + count], host.board.addresses[keys[:count], :2])
    assert not host.board.flags.any()


@BOTH
@pytest.mark.parametrize(("count", "posted"), [(0, 5), (2, 5), (1, board.RING - 1), (board.ROUND, 2**31 - 1)])
def test_locate_logs_the_keys_and_which_of_them_have_no_address(run, count, posted):
    host, keys = Host(board.ROUND, 4, range(0, board.ROUND, 3), posted), list(range(board.ROUND))[::-1]
    sources = host.locate(run, np.int32([[count, 0], *([key, 0] for key in keys)]), logs=True, passing=True)
    assert lead(host.board.flags[board.POSTED], posted) == bool(count)
    assert np.flatnonzero(host.board.log.any((1, 2))).tolist() == [posted % board.RING] * bool(count)
    if count:
        entry = host.board.log[posted % board.RING]
        assert entry[:, 0].tolist() == keys[:count] + [-1] * (board.ROUND - count)
        assert entry[:count, 1:3].tolist() == [[key % 3 > 0, 1] for key in keys[:count]]
        assert sources[0, 0] == host.board.flags[board.POSTED]


@BOTH
@pytest.mark.parametrize(("words", "guess"), [(4, None), (TILE_WORDS, 0), (TILE_WORDS, 1), (TILE_WORDS + 4, 3)])
def test_fetch_fills_the_named_slots_and_no_others(run, words, guess):
    host = Host(5, words, range(5))
    landed = (
        None if guess is None else Landed(jnp.array([-1, 2, guess]), jnp.outer(jnp.arange(5, 8), jnp.ones(words, int)))
    )
    want = np.stack([host.records[4], np.full(words, -1), np.full(words, 7) if guess == 3 else host.records[3]])
    blank = jnp.full((3, words), -1), jnp.ones(TALLY_SIZE, jnp.int32)
    pool, tally = run(fetch, *blank, MOVES, host.locate(on_references, MOVES), landed)
    np.testing.assert_array_equal(pool, want)
    assert (tally[:WAITED] - 1).tolist() == [9, 2, 2 * (guess is not None), guess == 3]


@BOTH
def test_fetch_leaves_a_move_with_no_source(run):
    host, blank = Host(5, 4, [3]), (jnp.full((3, 4), -1), jnp.zeros(TALLY_SIZE, jnp.int32))
    pool, tally = run(fetch, *blank, MOVES, host.locate(on_references, MOVES))
    assert (pool.tolist(), tally[:2].tolist()) == ([[-1] * 4] * 2 + [host.records[3].tolist()], [9, 1])


@BOTH
@pytest.mark.parametrize("answer", ["in time", "failed", "late", "needless"])
def test_the_device_waits_for_the_hosts_answer_even_as_its_count_wraps(run, answer, monkeypatch):
    def respond():
        host.board.answers[:, :2], host.board.flags[board.FAILED] = address_of(host.records[0]), answer == "failed"
        host.board.flags[board.ANSWERED] = host.board.flags[board.POSTED]

    moves = MOVES[: 3 + (answer != "late")]  # a shape of its own, since programs are kept
    monkeypatch.setattr(board, "PATIENCE_SECONDS", 0.01 if answer == "late" else 30.0)
    host = Host(5, 4, [4, 3] if answer == "needless" else [4], posted=2**31 - 1)
    sources, want = host.locate(on_references, moves, logs=True), np.zeros_like(moves)
    if answer in ("in time", "failed"):
        threading.Timer(0.05, respond).start()
    answers, made = run(await_answers, moves, sources, host.address, moves)
    want[2] = address_of(host.records[0]) * (answer == "in time")
    assert (answers.tolist(), bool(made)) == (want.tolist(), answer in ("in time", "needless"))


@BOTH
@pytest.mark.parametrize("keys", [[0], [2, -1, 1]])
def test_fetch_ahead_gives_the_records(run, keys):
    host = Host(3, words := AHEAD_BLOCKS * TILE_WORDS + 4, [])
    addresses = np.stack([address_of(host.records[key]) * (key >= 0) for key in keys])
    landed = run(fetch_ahead, jnp.array(keys), addresses, addresses, record_words=words)
    np.testing.assert_array_equal(landed.words[::2], host.records[keys[::2]])


@BOTH
def test_locate_can_give_the_places_in_ram(run):
    host = Host(5, 4, [4])
    host.board.addresses[:, 2:] = np.arange(10).reshape(5, 2)
    assert host.locate(run, MOVES, in_ram=True)[1:3].tolist() == [[8, 9], [6, 7]]


@BOTH
@pytest.mark.parametrize(
    ("likely", "most", "keys"),
    [
        ([1, -1, 2, 4, 4, 0, 3], 3, [4, 0, 3]),
        ([1, -1, 2, 4, 4, 0, 3], 1, [4, -1, -1]),
        ([1, -1, 2, 2, 2, 1, 1], 3, [-1, -1, -1]),
        ([3] * (CANDIDATES - 1) + [0, 4], 3, [3, 0, -1]),
    ],
)
@pytest.mark.parametrize("row", [0, 1])
def test_guesses_are_the_first_that_have_an_address_and_no_slot(run, likely, most, keys, row):
    """Expert 1 has slot 0, and expert 2 no address."""
    host, slots = Host(10, 4, [0, 1, 3, 4, 5, 6, 8, 9]), np.tile(np.int32([-1, 0, -1, -1, -1]), (2, 1))
    host.board.hints[...], keys = 1, [key + 5 * row * (key >= 0) for key in keys]
    operands = (
        jnp.array(slots),
        np.int32(row),
        Guess(np.int32([likely]), np.bool_([1]), np.int32(most)),
        host.address,
        slots,
    )
    after, got, sources = run(pick_guesses, *operands, size=3, hints=True)
    assert (after.tolist(), got.tolist()) == (slots.tolist(), keys)
    assert sources.tolist() == [address_of(host.records[key]).tolist() if key >= 0 else [0, 0] for key in keys]
    hinted = (likely + [-1] * board.ROUND)[: board.ROUND]
    assert host.board.hints[:, :2].tolist() == [[-1 if abs(x) == 1 else x + 5 * row, x == 2] for x in hinted]
    assert not host.board.flags.any() and not host.board.log.any()


@BOTH
def test_every_real_tokens_first_guess_comes_before_any_second(run):
    host, slots = Host(6, 4, range(6)), np.full((1, 6), -1, np.int32)
    guess = Guess(np.int32([[5, 1], [2, 3], [4, 0]]), np.bool_([1, 0, 1]), np.int32(3))
    keys = run(pick_guesses, jnp.array(slots), np.int32(0), guess, host.address, slots, size=3, hints=False)[1]
    assert keys.tolist() == [5, 4, 1] and not host.board.hints.any()


@BOTH
@pytest.mark.parametrize(
    ("readers", "terms", "owners", "fetched"),
    [
        ("eeeeee", (0.0, 9), [6, 7, 8, 9, 10, 11], []),
        ("eeeeee", (0.5, 9), [6, 7, 8, 9, 10, 11], [0, 1, 3]),
        ("eeeeee", (0.49, 9), [6, 7, 8, 9, 10, 11], [0, 1]),
        ("heeeen", (0.5, 9), [6, 7, 8, 9, 10, 11], [1, 3, 5]),  # pageable RAM is the CPU's, and the disk the link's
        ("eeeehe", (0.0, 2), [6, 7, 8, 9, 10, 11], [4]),  # its uses lead by three, and the next best's by two
        ("eeeeee", (0.0, 9), [6, EMPTY, 8, 9, EMPTY, 11], [0, 1]),
    ],
)
def test_a_split_leaves_the_cpu_what_the_link_need_not_take(run, readers, terms, owners, fetched):
    directory = directory_of(owners, [[0, 0, 9, 3, 4, 0], [1] * 6])
    split = Split(np.int32(["neh".index(letter) for letter in readers]), np.float32(terms))
    chosen = np.int32([[0, 1, 3], [4, 5, 0]])
    after, slots, moves = run(place, directory, np.int32(0), chosen, split, decays=DECAYS)
    assert moves[0, 0] == len(fetched) and moves[1 : 1 + len(fetched), 0].tolist() == fetched
    assert np.flatnonzero(after.slots[0] >= 0).tolist() == fetched and (after.slots >= 0).sum() >= 4
    np.testing.assert_array_equal(slots, np.array(after.slots)[0, chosen])
    np.testing.assert_array_equal(after.uses, run(place, directory, np.int32(0), chosen, decays=DECAYS)[0].uses)


@pytest.mark.parametrize(("experts", "capacity", "tokens"), [(THREADS + 1, 300, 8), (2 * THREADS, 20, 32)])
def test_place_with_a_split_matches_its_reference(experts, capacity, tokens):
    rng = np.random.default_rng(capacity)
    owners = np.append(rng.permutation(3 * experts)[: capacity - 2], [EMPTY, RESERVED])
    operands = directory_of(owners, rng.random((3, experts)) * 4), np.int32(1), rng.integers(-1, experts, (tokens, 6))
    split = Split(rng.integers(0, 3, experts, np.int32), np.float32([0.1, 2]))
    got, want = (run(place, *jax.device_put(operands), split, decays=DECAYS) for run in (on_kernels, on_references))
    count = want[2][0, 0]
    assert 3 < count < on_references(place, *operands, decays=DECAYS)[2][0, 0]
    for a, b in zip(*((*x[0][:2], x[1], x[2][: 1 + count]) for x in (got, want)), strict=True):
        np.testing.assert_array_equal(a, b)


class Jobs:
    def __init__(self, tokens, active, embed, posted):
        self.link, rng = link_to(jax.devices()[0]), np.random.default_rng(embed)
        self.link.register(memory := allocate(1, jobs.offsets(active, embed).end)[0])
        self.memory, self.address = memory, address_of(memory)
        self.job = jobs.Job.at(self.address, active, embed)
        self.job.flags[jobs.POSTED] = self.job.answered[:, 0] = posted
        self.x = rng.standard_normal((tokens, embed)).astype(jnp.bfloat16)
        self.chosen, self.slots = (rng.integers(-1, top, (tokens, active), np.int32) for top in (5, 1))
        self.chosen.flat[[0, -1]], self.slots.flat[[0, -1]] = 0, (0, -1)
        self.given = (self.chosen >= 0) & (self.slots < 0)

    def submit(self, run):
        operands = self.x, self.chosen, self.slots, np.int32(10), np.int32(3), self.address
        return np.array(run(submit_job, *operands, limit=7.0))


JOB_SHAPES = pytest.mark.parametrize(
    ("tokens", "active", "embed"), [(1, 2, 4 * THREADS), (2, 3, 4 * THREADS + 4), (32, 5, 36)]
)


@BOTH
@JOB_SHAPES
@pytest.mark.parametrize(("posted", "number"), [(0, 3), (2**31 - 1, 1 - 2**31), (-1, 1)])
def test_a_job_names_the_pairs_with_no_slot_and_holds_their_inputs(run, tokens, active, embed, posted, number):
    host = Jobs(tokens, active, embed, posted)
    tickets, job = host.submit(run), host.job
    np.testing.assert_array_equal(tickets, np.where(host.given, number, jobs.NO_TICKET))
    assert job.flags[jobs.POSTED] == number and not job.flags[jobs.LATE]
    assert job.flags[jobs.HEADER :][:3].tolist() == [3, tokens, np.float32(7).view(np.int32)]
    np.testing.assert_array_equal(job.keys[: tickets.size, 0], np.where(host.given, host.chosen + 10, -1).ravel())
    np.testing.assert_array_equal(job.inputs[:tokens, :embed], host.x.astype(np.float32))
    untouched = job.keys[tickets.size :], job.inputs[tokens:], job.inputs[:, embed:], job.outputs
    assert not any(map(np.any, untouched)) and (job.answered[:, 0] == posted).all()


@BOTH
@pytest.mark.parametrize("late", [False, True])
def test_no_job_is_posted_if_every_pair_has_a_slot_or_the_last_was_late(run, late):
    host = Jobs(2, 3, 4 * THREADS + 4, 5)
    host.job.flags[jobs.LATE], host.slots = late, host.slots * late
    before = host.memory.copy()
    np.testing.assert_array_equal(host.submit(run), host.given * late * jobs.REFUSED)
    np.testing.assert_array_equal(host.memory, before)


@BOTH
@JOB_SHAPES
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_the_hosts_outputs_replace_those_with_a_ticket_once_they_come(run, tokens, active, embed, dtype):
    def respond():
        host.job.outputs[...] = answers
        host.job.answered[:, 0] = host.job.flags[jobs.POSTED]

    host = Jobs(tokens, active, embed, 2**31 - 1)
    answers, own = np.random.default_rng(0).random(host.job.outputs.shape, np.float32), (tokens, active, embed)
    tickets = host.submit(on_references)
    threading.Timer(0.05, respond).start()
    got = run(collect_job, jnp.full(own, 2, dtype), tickets, host.address)
    want = np.where(host.given[..., None], answers[: tickets.size].reshape(own), 2).astype(dtype)
    assert (np.array(got) == want).all() and not host.job.flags[jobs.LATE]


@BOTH
@pytest.mark.parametrize("ticket", [7, jobs.REFUSED])
def test_an_output_that_does_not_come_is_not_a_number(run, ticket, monkeypatch):
    monkeypatch.setattr(jobs, "PATIENCE_SECONDS", 0.01)
    host = Jobs(1, 2, 8, 5)  # a shape of its own, since programs are kept
    got = run(collect_job, jnp.ones((1, 2, 8)), np.int32([[jobs.NO_TICKET, ticket]]), host.address)
    assert (got[0, 0] == 1).all() and np.isnan(got[0, 1]).all() and host.job.flags[jobs.LATE] == ticket % 2


@pytest.mark.skipif(ON_GPU, reason="a real GPU cannot follow a made-up address")
@pytest.mark.parametrize("boundary", [2**40, 2**40 + 2**31])
def test_a_job_may_lie_across_the_end_of_an_addresss_low_word(boundary, monkeypatch):
    host, start = Jobs(1, 2, 4 * THREADS, 7), boundary - 64
    own = range(host.memory.ctypes.data, host.memory.ctypes.data + host.memory.nbytes)
    monkeypatch.setattr(remote, "moved", {own: range(start, start + len(own))})
    host.job.outputs[...] = 3
    assert (
        on_kernels(collect_job, jnp.ones((1, 2, 4 * THREADS)), np.int32([[7, 7]]), address_of(host.memory)) == 3
    ).all()


def test_a_reference_reads_ram_however_many_programs_are_queued_behind_it():
    """XLA lets 32 be in flight on a CPU. A callback that needed one more would wait for ever."""
    host, x = Host(1, 4, []), jnp.ones((512, 512))
    step = jax.jit(lambda x, address: x @ x / 512 + 0.0 * read(address + jnp.int32(x[0, 0] > 2), 4)[0, 0])
    for _ in range(80):
        x = step(x, address_of(host.records))
    assert x[0, 0] == 1
