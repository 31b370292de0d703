"""Each kernel against its reference, on small random operands."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from converters import Ds4jaxError
from ds4jax.experts.link import allocate, link_to
from pallas_kernels import PLATFORM_KERNELS, sparse
from pallas_kernels.attention import causal_attention, windowed_attention
from pallas_kernels.caches import SLACK, Compression, Normed, update_caches
from pallas_kernels.checker import Checker
from pallas_kernels.delta import Inputs as DeltaInputs
from pallas_kernels.delta import Parameters, gated_delta, recurrence_shapes
from pallas_kernels.hyper import HyperConfig, read_streams
from pallas_kernels.indexer import score_rows, select_rows
from pallas_kernels.mailbox import post, receive
from pallas_kernels.mailbox.layout import FIRST_MASK, MAX_MASKS, MAX_REPORT_WORDS, READY, RING
from pallas_kernels.matmul import Partial, Projection, matmul, project
from pallas_kernels.matmul.matvec import MAX_TOKENS
from pallas_kernels.mixer import Written, mix_streams
from pallas_kernels.moe import run_experts
from pallas_kernels.operation import checking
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
from pallas_kernels.paging.directory import EMPTY, PAGE_WORDS, TALLY_SIZE, Directory, Guess, Split
from pallas_kernels.quant import FORMATS, ExpertLayout, QuantMatrix
from pallas_kernels.quant.random import SCALES, random_rows
from pallas_kernels.router import fits_beside, route_beside_shared, route_by_score, route_by_softmax, route_by_token
from pallas_kernels.simt.launch import interpreting
from pallas_kernels.simt.remote import address_of
from pallas_kernels.sparse import attend_blocks, masked_gpu, select_blocks, stage_blocks, store_rows, update_blocks
from pallas_kernels.sparse.records import record_bounds

TOKENS = (1, 32, 127, 128, 129)
EMBED, HEADS, WIDTH, WINDOW, ROWS, TOP, EXPERTS, ACTIVE = 256, 16, 512, 128, 160, 32, 16, 6
FREQUENCIES = tuple(10000 ** (-i / 32) for i in range(32))
SLOTS: Any = np.ones(1, np.int32)


def _platform(device: jax.Device) -> str:
    return "gpu" if interpreting.value else device.platform


class _Calls:
    """A method for each kernel, which calls it. The sequence has the second of two slots, and its last position ends
    a group of every compressor.
    """

    def __init__(self, tokens: int, device: jax.Device) -> None:
        self.tokens, self.device, self.random = tokens, device, np.random.default_rng(tokens)
        self.backend: Any = _platform(device)
        self.dtype = jnp.float32 if self.backend == "cpu" else jnp.bfloat16
        self.positions: Any = np.arange(4 * ROWS - tokens, 4 * ROWS, dtype=np.int32)[None]

    def _floats(self, *shape: int, dtype: Any = np.float32) -> Any:
        return self.random.standard_normal(shape).astype(dtype)

    def _halves(self, *shape: int) -> Any:
        return self._floats(*shape, dtype=jnp.bfloat16)

    def _inputs(self) -> Any:
        return self._floats(self.tokens, EMBED, dtype=self.dtype)

    def _partial(self, *shape: int) -> Partial:
        return Partial.of(self._floats(*shape))

    def _words(self, *shape: int) -> Any:
        return self.random.integers(-(2**31), 2**31, shape, np.int32)

    def _packed(self, name: str, rows: int) -> Any:
        return FORMATS[name].pack(random_rows(self.random, FORMATS[name], rows, EMBED, EMBED**-0.5))

    def _choices(self, options: int, count: int) -> Any:
        return self._floats(self.tokens, options).argsort()[:, :count].astype(np.int32)

    def attention(self) -> None:
        if self.backend == "cpu":
            queries, cache = self._floats(1, self.tokens, 2, 2, 64) / 8, self._floats(2, 2, 768, 2, 64)
            bounds = self.positions[:, 0], jnp.array([self.tokens]), SLOTS
            causal_attention(queries, cache[0], cache[1], *bounds, dtype=self.dtype, backend="cpu")
            return
        operands = self._halves(1, self.tokens, HEADS, WIDTH), self._floats(HEADS)
        window = self._halves(2, WINDOW + self.tokens, WIDTH), self.positions
        rows = self._halves(2, ROWS, WIDTH), TOP - self.positions % 3, self._choices(ROWS, TOP)[None]
        windowed_attention(
            *operands, *window, *rows, SLOTS, SLOTS, window=WINDOW, frequencies=FREQUENCIES, epsilon=1e-6, backend="gpu"
        )

    def caches(self) -> None:
        def compression(ratio: int, groups: int) -> Compression:
            products = self._partial(1, self.tokens, groups * WIDTH), self._partial(1, self.tokens, groups * WIDTH)
            state = self._floats(2, groups * ratio + SLACK, 2 * groups * WIDTH), self._halves(2, ROWS, WIDTH)
            return Compression(*products, self._floats(ratio, groups * WIDTH), self._floats(WIDTH), *state)

        latent, key = (Normed(self._partial(1, self.tokens, WIDTH), self._floats(WIDTH)) for _ in range(2))
        state = self._halves(2, WINDOW + SLACK, WIDTH), [compression(4, 2), compression(128, 1)]
        update_caches(latent, key, *state, self.positions, SLOTS, frequencies=FREQUENCIES, epsilon=1e-6, backend="gpu")

    def delta(self) -> None:
        shapes = recurrence_shapes(2, heads=3, key_heads=1, width=128, taps=4)
        state = jax.tree.map(lambda x: (self._floats(*x.shape) / 8).astype(x.dtype), shapes)
        inputs = DeltaInputs(*(self._partial(1, self.tokens, width) for width in (5 * 128, 3 * 128, 3, 3)))
        parameters = Parameters(self._floats(5 * 128, 4), -(self._floats(3) ** 2), self._floats(3), self._floats(128))
        places = self.positions[:, 0], jnp.full(1, self.tokens), SLOTS
        gated_delta(inputs, parameters, state, *places, epsilon=1e-6, dtype=jnp.bfloat16, backend="gpu")

    def hyper(self) -> None:
        operands = self._floats(self.tokens, 4, EMBED), self._partial(self.tokens, 24)
        weights = self._floats(3), self._floats(24), self._floats(EMBED)
        options: Any = {"config": HyperConfig(20, 1e-6, 1e-6), "dtype": jnp.bfloat16, "backend": "gpu"}
        read_streams(*operands, *weights, **options)
        if self.tokens == 1:
            read_streams(*operands, *weights, self._floats(1, 4), **options)

    def indexer(self) -> None:
        queries = self._halves(1, self.tokens, HEADS, 128), self.positions, self._partial(1, self.tokens, HEADS)
        rows = self._halves(2, ROWS, 128), (self.positions + 1) // 4, SLOTS
        select_rows(*queries, *rows, top=TOP, frequencies=FREQUENCIES, backend="gpu")
        if self.tokens == 1:
            among = self._choices(ROWS // 4, ROWS // 4)[None]
            score_rows(*queries, *rows, among, block_rows=4, frequencies=FREQUENCIES, backend="gpu")

    def mailbox(self) -> None:
        words, link = allocate(FIRST_MASK + MAX_MASKS, MAX_REPORT_WORDS), link_to(self.device)
        words[...], words[0, READY] = self._words(*words.shape), RING + 2
        link.register(words)
        address, step = jnp.array(address_of(words)), jnp.int32(RING + 1)
        options: Any = {"width": MAX_REPORT_WORDS, "backend": "gpu"}
        receive(address, step, jnp.array(True), self._floats(1, 1), count=self.tokens, **options)
        jax.block_until_ready(post(address, step, self._words(48 * self.tokens), **options))
        jax.effects_barrier()  # the words must outlast their check

    def matmul(self) -> None:
        x, plain = self._inputs(), self._floats(EMBED, EMBED, dtype=np.float16).view(np.int32)
        words = {"Q8_0": self._packed("Q8_0", EMBED), "F16": plain}
        matrices = [QuantMatrix(words[name], FORMATS[name], EMBED) for name in words]
        matmul(x, matrices[0], backend=self.backend)
        project(x, [Projection(matrix) for matrix in matrices], backend=self.backend)
        if self.tokens == 1:  # every decoder, in one launch; prefill uses the same, but would compile each apart
            matrices = [QuantMatrix(self._packed(name, 32), FORMATS[name], EMBED) for name in SCALES]
            project(x, [Projection(matrix) for matrix in matrices], backend=self.backend)

    def mixer(self) -> None:
        def matrix(rows: int, columns: int) -> QuantMatrix:
            values = (self._floats(rows, columns) * columns**-0.5).astype(jnp.bfloat16)
            return QuantMatrix(values.view(np.int32), FORMATS["BF16"], columns)

        written = Written(self._partial(self.tokens, EMBED), self._floats(self.tokens, 4))
        weights = self._floats(4 * EMBED), [matrix(68, 4 * EMBED)], matrix(4 * EMBED, 64)
        mix_streams(
            self._floats(self.tokens, 4, EMBED), written, *weights, epsilon=1e-6, dtype=self.dtype, backend=self.backend
        )

    def moe(self) -> None:
        x, slots = self._inputs(), self._choices(EXPERTS, ACTIVE)
        for gate, down in (("IQ2_XXS", "Q2_K"), ("Q4_K", "Q4_K")):
            layout = ExpertLayout.of(FORMATS[gate], FORMATS[gate], FORMATS[down], embed=EMBED, hidden=EMBED)
            parts = [self._packed(name, EXPERTS * EMBED).reshape(EXPERTS, -1) for name in (gate, gate, down)]
            pool = jnp.asarray(np.hstack(parts))
            run_experts(x, pool, slots, layout=layout, limit=10.0, experts=EXPERTS, backend=self.backend)

    def paging(self) -> None:
        owners, uses = np.array([3, 5, *[EMPTY] * ACTIVE], np.int32), self._floats(2, 1, EXPERTS) ** 2
        row, chosen = jnp.int32(0), self._choices(EXPERTS, ACTIVE)
        moves = place(Directory.of(owners, uses), row, chosen, decays=(0.99, 0.999), backend="gpu")[2]
        memory, link = allocate(EXPERTS + 1, board.words(EXPERTS)), link_to(self.device)
        memory[1:] = self._words(*memory[1:].shape)
        if link.pin(memory):  # or else nothing would use these five
            board.Board.of(memory[0]).addresses[:, :2] = list(map(address_of, memory[1:]))
            address, tally = jnp.array(address_of(memory)), jnp.zeros(TALLY_SIZE, jnp.int32)
            sources = locate(moves, address, tally, keys=EXPERTS, backend="gpu")
            await_answers(moves, sources, address, tally, backend="gpu")
            held, guess = Directory.of(owners, uses).slots, Guess(chosen, chosen[:, 0] > 0, jnp.int32(1))
            guesses = pick_guesses(held, row, guess, address, tally, size=2, hints=True, backend="gpu")[1:]
            landed = fetch_ahead(*guesses, tally, record_words=PAGE_WORDS, backend="gpu")
            pool = self._words(owners.size, PAGE_WORDS)
            jax.block_until_ready(fetch(pool, tally, moves, sources, landed, backend="gpu"))
            jax.effects_barrier()  # the records must outlast their check
        if self.tokens <= MAX_TOKENS:
            split = Split(jnp.arange(EXPERTS) % 3, jnp.array([0.3, 1]))
            slots = place(Directory.of(owners, uses), row, chosen, split, decays=(0.99, 0.999), backend="gpu")[1]
            self._job(chosen, slots)

    def _job(self, chosen: Any, slots: Any) -> None:
        """`pool_workers`', with its answer there already."""
        memory, link = allocate(1, jobs.offsets(ACTIVE, EMBED).end), link_to(self.device)
        if link.pin(memory):
            job, address, zero = (
                jobs.Job.at(address_of(memory), ACTIVE, EMBED),
                jnp.array(address_of(memory)),
                jnp.int32(0),
            )
            job.outputs[...], job.answered[...] = self._floats(*job.outputs.shape), 3
            tickets = submit_job(self._inputs(), chosen, slots, zero, zero, address, limit=10.0, backend="gpu")
            jax.block_until_ready(collect_job(self._floats(*slots.shape, EMBED), tickets, address, backend="gpu"))
            jax.effects_barrier()  # the job must outlast its check

    def router(self) -> None:
        logits, tokens = self._partial(self.tokens, 256), jnp.arange(self.tokens)[::-1]
        route_by_score(logits, self._floats(256), active=ACTIVE, scale=1.5, backend="gpu")
        route_by_token(logits, self._choices(256, ACTIVE), tokens, scale=1.5, backend="gpu")
        route_by_softmax(logits, active=ACTIVE, backend="gpu")
        if fits_beside(self.tokens, down := QuantMatrix(self._packed("IQ4_NL", EMBED), FORMATS["IQ4_NL"], EMBED)):
            gate, up = (self._partial(self.tokens, EMBED) for _ in range(2))
            route_beside_shared(logits, gate, up, down, active=ACTIVE, dtype=jnp.bfloat16, backend="gpu")

    def sparse(self) -> None:
        def normed(columns: int, width: int) -> Normed:
            return Normed(self._partial(1, self.tokens, columns), self._floats(width))

        gated, key, positions = normed(24 * 512, 256), normed(512, 256), self.positions
        inputs = sparse.Inputs(gated, key, key.x, normed(512, 128), normed(128, 128))
        keys, values = self._halves(2, 2, 4 * ROWS, 2, 256)
        caches = sparse.Caches(self._floats(2, 4 + SLACK, 128), keys, values, self._halves(2, ROWS, 128))
        bounds = positions[:, 0], jnp.array([self.tokens]), None, SLOTS
        new = update_blocks(inputs, caches, *bounds, frequencies=FREQUENCIES, epsilon=1e-6, backend="gpu")
        selected = select_blocks(new.index_queries, (positions + 1) // 4, new.caches[3], SLOTS, top=TOP, backend="gpu")
        attend_blocks(new.queries, gated.x, positions, selected, *new.caches[1:3], SLOTS, ratio=4, backend="gpu")
        self._records()

    def _records(self) -> None:
        """`kv_resident`'s."""
        new, frames = tuple(self._halves(2, 1, self.tokens, 2, 256)), tuple(self._halves(2, 2, 4 * TOP, 2, 256))
        records, link = allocate(ROWS, record_bounds(new, 4)[-1]), link_to(self.device)
        if link.pin(records):  # or else nothing would use these two
            address, bounds = jnp.array([address_of(records)] * 2), (self.positions[:, 0], jnp.array([self.tokens]))
            address = store_rows(address, new, *bounds, SLOTS, ratio=4, backend="gpu")
            blocks = jnp.arange(ROWS - TOP, ROWS)[None]
            jax.block_until_ready(stage_blocks(address, frames, blocks, blocks % 4, SLOTS, ratio=4, backend="gpu"))
            jax.effects_barrier()  # the records must outlast their check


def kernels_on(device: jax.Device, off: frozenset[str]) -> list[str]:
    return sorted({*PLATFORM_KERNELS[_platform(device)]} - off)


def compare_kernel(kernel: str, device: jax.Device) -> str:
    """Says how near it is to its reference, or raises if that is too far."""
    most = {"caches": SLACK, "mailbox": MAX_MASKS}.get(kernel, max(TOKENS))  # they have no kernel for more
    counts = sorted({min(count, most) for count in TOKENS}) + [masked_gpu.MIN_TOKENS] * (kernel == "sparse")
    checker = Checker()
    for tokens in counts:
        with checking(checker), jax.default_device(device):
            getattr(_Calls(tokens, device), kernel)()
        for fault in checker.take_faults():
            raise Ds4jaxError(f"at {tokens} tokens, {fault.describe()}")
    return f"within {100 * checker.worst[kernel]:.2f}% of its reference at {', '.join(map(str, counts))} tokens"
