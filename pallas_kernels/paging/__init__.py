"""A cache of experts that the device runs by itself: choosing slots, and filling them from the host's pinned memory."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from pallas_kernels import Backend
from pallas_kernels.operation import operation
from pallas_kernels.paging import fetch_gpu, guess_gpu, jobs_gpu, jobs_reference, locate_gpu, place_gpu, reference
from pallas_kernels.paging.directory import Directory, Guess, Landed, Split


@operation("decays")
def place(
    directory: Directory,
    row: Int32[Array, ""],
    chosen: Int32[Array, "tokens active"],
    split: Split | None = None,
    *,
    decays: tuple[float, ...],
    backend: Backend,
) -> tuple[Directory, Int32[Array, "tokens active"], Int32[Array, "moves 2"]]:
    """Gives slots to the chosen experts that have none, lowest expert first, for as long as slots can be had.

    Empty slots go first, then those of the least used experts; never a chosen expert's, or a reserved one. The row's
    counts decay, and gain one token's worth between them, however many tokens there are. A choice of −1 is no choice.

    Also returns each choice's slot, or −1; and the moves that must fill the new slots. Their first row holds their
    number and the number of experts that had a slot, each next row a key and its slot, and the rest is undefined.

    With a `split`, some misses are left to the CPU, and the slots that they would have had are not used. Of the m that
    either side can read, the link takes the first ⌊(m + 1) · share⌋. It also takes any whose slot is empty, or whose
    uses lead those of that slot's owner by enough.
    """
    return (place_gpu if backend == "gpu" else reference).place(directory, row, chosen, split, decays)


@operation("keys", "logs", "passing", "in_ram")
def locate(
    moves: Int32[Array, "moves 2"],
    address: Int32[Array, "2"],
    after: Array,
    *,
    keys: int,
    logs: bool = False,
    passing: bool = False,
    in_ram: bool = False,
    backend: Backend,
) -> Int32[Array, "moves 2"]:
    """Returns each move's source on the board at `address`, which has so many `keys`, once `after` has been computed.

    If it `logs`, there are at most `board.ROUND` moves. They make an entry, whose number is in the first row. With
    `in_ram`, it returns their cells' last two words.
    """
    return (locate_gpu if backend == "gpu" else reference).locate(moves, address, after, keys, logs, passing, in_ram)


@operation()
def await_answers(
    moves: Int32[Array, "moves 2"],
    sources: Int32[Array, "moves 2"],
    address: Int32[Array, "2"],
    after: Array,
    *,
    backend: Backend,
) -> tuple[Int32[Array, "moves 2"], Bool[Array, ""]]:
    """Returns the host's sources for the moves that `locate` logged with none, and whether it gave them in time.

    All other rows are zero. It starts to wait once `after` has been computed.
    """
    return (locate_gpu if backend == "gpu" else reference).await_answers(moves, sources, address, after)


@operation()
def fetch(
    pool: Int32[Array, "slots record"],
    tally: Int32[Array, " counts"],
    moves: Int32[Array, "moves 2"],
    sources: Int32[Array, "moves 2"],
    landed: Landed | None = None,
    *,
    backend: Backend,
) -> tuple[Int32[Array, "slots record"], Int32[Array, " counts"]]:
    """Makes the moves whose source is not zero, and adds them to the tally.

    A record that has landed is taken from there.
    """
    return (fetch_gpu if backend == "gpu" else reference).fetch(pool, tally, moves, sources, landed)


@operation("size", "hints")
def pick_guesses(
    slots: Int32[Array, "rows experts"],
    row: Int32[Array, ""],
    guess: Guess,
    address: Int32[Array, "2"],
    after: Array,
    *,
    size: int,
    hints: bool,
    backend: Backend,
) -> tuple[Int32[Array, "rows experts"], Int32[Array, " size"], Int32[Array, "size 2"]]:
    """Goes through every token's first choice, then every second, up to `CANDIDATES` in all. It takes the different
    ones that have no slot, and an address on the board once `after` has been computed. Returns their keys and sources,
    filled up with −1 and 0.

    If it `hints`, the first `board.ROUND` replace the board's hints. `slots` comes back as it was, so that `place` can
    wait for this and change it with no copy.
    """
    run = (guess_gpu if backend == "gpu" else reference).pick_guesses
    return run(slots, row, guess, address, after, size, hints)


@operation("record_words")
def fetch_ahead(
    keys: Int32[Array, " guesses"],
    addresses: Int32[Array, "guesses 2"],
    after: Array,
    *,
    record_words: int,
    backend: Backend,
) -> Landed:
    """Fetches the record at each address whose key is not −1, once `after` is computed, on a few blocks."""
    if backend == "reference":
        return Landed(keys, reference.read(jnp.where(keys[:, None] >= 0, addresses, 0), record_words))
    return Landed(keys, fetch_gpu.fetch_ahead(keys, addresses, after, record_words))


@operation("limit")
def submit_job(
    x: Float[Array, "tokens embed"],
    chosen: Int32[Array, "tokens active"],
    slots: Int32[Array, "tokens active"],
    first: Int32[Array, ""],
    number: Int32[Array, ""],
    address: Int32[Array, "2"],
    *,
    limit: float,
    backend: Backend,
) -> Int32[Array, "tokens active"]:
    """Asks the host for the outputs of the chosen experts that have no slot, if any. Returns each pair's ticket.

    Their keys count from `first`, in the pool with that `number`. The job before must have been collected.
    """
    run = (jobs_gpu if backend == "gpu" else jobs_reference).submit_job
    return run(x, chosen, slots, first, number, address, limit)


@operation()
def collect_job(
    out: Float[Array, "tokens active embed"],
    tickets: Int32[Array, "tokens active"],
    address: Int32[Array, "2"],
    *,
    backend: Backend,
) -> Float[Array, "tokens active embed"]:
    """Replaces the output of each pair that has a ticket with the host's; or with NaN, if that comes too late."""
    return (jobs_gpu if backend == "gpu" else jobs_reference).collect_job(out, tickets, address)
