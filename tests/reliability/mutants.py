"""The faults that `mutation` puts in the kernels, one at a time."""

import re
from pathlib import Path
from typing import NamedTuple

KERNELS = Path(__file__).parents[2] / "pallas_kernels"


class Mutant(NamedTuple):
    name: str
    file: str  # in `KERNELS`
    tests: str  # an operation; after a space, part of the name of the tests to try first
    right: str  # occurs once in the file
    wrong: str

    def planted(self) -> str:
        source = (KERNELS / self.file).read_text()
        if (count := source.count(self.right)) != 1:
            raise ValueError(f"{self.name}: {self.right!r} occurs {count} times in {self.file}")
        return source.replace(self.right, self.wrong)


_OFF_BY_ONE = {
    "attention/gpu.py": [
        ("window one too long", "attention wraps", "position + 1, window)", "position + 1, window + 1)"),
        ("one key too many", "attention", "+ first < count", "+ first <= count"),
        ("ring wraps early", "attention", "index > newest", "index >= newest"),
        ("tile of one row lost", "attention", "row_count + TILE_KEYS - 1", "row_count + TILE_KEYS - 2"),
        ("one head too many", "attention", "wanted_heads < heads", "wanted_heads <= heads"),
    ],
    "attention/softmax.py": [("combine: one run too many", "attention wraps", "wanted < width", "wanted <= width")],
    "caches/gpu.py": [
        ("norm: one run too many", "caches", "RUN), wanted < width", "RUN), wanted <= width"),
        ("key: position 0 lost", "caches [8-4", "pl.when(position >= 0)(", "pl.when(position > 0)("),
        ("compress: member at 0 lost", "caches", "back <= position", "back < position"),
        ("compress: ring wraps early", "caches", "back > newest", "back >= newest"),
        ("compress: one row too many", "caches", "position < capacity * ratio", "position < (capacity + 1) * ratio"),
    ],
    "delta/decode_gpu.py": [
        ("one pending token lost", "delta decode", "pl.when(kept > 0)", "pl.when(kept > 1)"),
        ("ring wraps late", "delta decode", "rows >= size", "rows > size"),
        ("history written twice", "delta decode", "head) < key_heads", "head) <= key_heads"),
    ],
    "delta/prefill_gpu.py": [("span of one token lost", "delta prefill", "+ SPAN - 1, SPAN)", "+ SPAN - 2, SPAN)")],
    "delta/spans_gpu.py": [
        ("one gate too many", "delta prefill", "lane + first < length", "lane + first <= length"),
        ("a token decays itself", "delta prefill", "lane < rows", "lane <= rows"),
    ],
    "delta/vectors_gpu.py": [("half a vector's length", "delta decode", "(1, 2, 4, 8, 16)", "(1, 2, 4, 8)")],
    "hyper/gpu.py": [
        ("one mix too many", "hyper batch", "projected.shape[-1] - 1", "projected.shape[-1]"),
        ("one iteration too few", "hyper", "fori_loop(1, config", "fori_loop(2, config"),
        ("one share for all", "hyper given_shares", "np.arange(n))[:, 0]", "0 * np.arange(n))[:, 0]"),
    ],
    "indexer/gpu.py": [
        ("one score too many", "indexer", "target < count", "target <= count"),
        ("one head too many", "indexer", "None] < heads", "None] <= heads"),
        ("one token too many", "indexer share_a_block", "tokens - step, size", "tokens - step + 1, size"),
        ("spans too short", "indexer", "(split + 1) * span,", "(split + 1) * span - 1,"),
        ("last tile not fetched", "indexer", "TILE_ROWS < end", "TILE_ROWS + 1 < end"),
        ("candidates a row off", "indexer candidates", "- place) * block_rows", "- place) * block_rows + 1"),
    ],
    "indexer/top_gpu.py": [
        ("one row too many", "indexer top_rows", "where(places < count", "where(places <= count"),
        ("one tie too many", "indexer top_rows", "16 < ties_wanted", "16 <= ties_wanted"),
        ("one more than top kept", "indexer top_rows", "count > top", "count > top + 1"),
        ("last bin lost", "indexer top_rows", "prefix, BINS - 1)", "prefix, BINS - 2)"),
    ],
    "mailbox/gpu.py": [
        ("post: ring wraps early", "mailbox ring", "layout.RING - 1", "layout.RING - 2"),
        ("post: step 0 lost", "mailbox ring", "pl.when(step >= 0)", "pl.when(step > 0)"),
        ("receive: the next mask", "mailbox ready", "block + layout.FIRST_MASK", "block + layout.FIRST_MASK - 1"),
        ("receive: step 0 lost", "mailbox ready", "steps_gmem[0] >= 0", "steps_gmem[0] > 0"),
        ("receive: step 0 has no masks", "mailbox ready", "when(steps_gmem[1] > 0)", "when(steps_gmem[1] > 1)"),
    ],
    "matmul/decoders.py": [
        ("BF16: mask", "matmul [1-BF16", "_floats(4, lambda words: words)", "_floats(4, lambda w: w & 0x7FFFFFFF)"),
        ("F16: shift", "matmul [1-F16", "half_to_float(words >> 16)", "half_to_float(words >> 15)"),
        ("F32: index", "matmul [1-F32", "values[..., 1::2])", "values[..., [1, 3, 5, 6]])"),
    ],
    "matmul/decoder.py": [("a share's last byte", "matmul [1-MXFP4", "member) & 3)", "member) & 2)")],
    "matmul/integer_decoders.py": [
        ("Q8_0: mask", "matmul [1-Q8_0", "0x007F007F", "0x007F007E"),
        ("Q2_K: mask", "matmul [1-Q2_K", "(scale >> 4) & 15", "(scale >> 4) & 14"),
        ("Q4_K: mask", "matmul [1-Q4_K", "+ 8 * plane) & 63", "+ 8 * plane) & 62"),
        ("Q2_0: centre", "matmul [1-Q2_0", "0xC110", "0xC100"),
        ("Q4_0: centre", "matmul [1-Q4_0", "_NIBBLES, 8, simt", "_NIBBLES, 7, simt"),
        ("Q4_1: shift", "matmul [1-Q4_1", "factors >> 16)\n", "factors >> 17)\n"),
        ("Q5_1: shift", "matmul [1-Q5_1", "factors >> 16))", "factors >> 17))"),
        ("Q5_0: mask", "matmul [1-Q5_0", "16, 4)) & 15", "16, 4)) & 14"),
        ("Q3_K: scale's centre", "matmul [1-Q3_K", "plane, 32)", "plane, 31)"),
        ("Q5_K: bound", "matmul [1-Q5_K", "member < 2", "member <= 2"),
        ("Q6_K: centre", "matmul [1-Q6_K", "2), 32, step", "2), 31, step"),
    ],
    "matmul/codebook_decoders.py": [
        ("IQ2_XXS: mask", "matmul [1-IQ2_XXS", "piece) & 255)", "piece) & 254)"),
        ("IQ2_XS: mask", "matmul [1-IQ2_XS", "both & 511", "both & 510"),
        ("IQ2_S: high bits", "matmul [1-IQ2_S", "0x300", "0x100"),
        ("IQ3_XXS: mask", "matmul [1-IQ3_XXS", "7 * i) & 127", "7 * i) & 126"),
        ("IQ3_S: shift", "matmul [1-IQ3_S", "high = (high << 8)", "high = (high << 7)"),
        ("IQ4_NL: mask", "matmul [1-IQ4_NL", "0x77777777", "0x77777776"),
        ("IQ4_XS: scale's centre", "matmul [1-IQ4_XS", "15) - 32", "15) - 31"),
        ("MXFP4: exponent", "matmul [1-MXFP4", "255) - 1, 0", "255) - 2, 0"),
        ("NVFP4: mask", "matmul [1-NVFP4", "scale & 127", "scale & 126"),
    ],
    "matmul/iq1_decoders.py": [
        ("IQ1_S: high bits", "matmul [1-IQ1_S", "0x1C00", "0x0C00"),
        ("IQ1_M: factor", "matmul [1-IQ1_M", "0x7531", "0x7513"),
        ("IQ1_S: a level in bytes", "matmul bytes[IQ1_S", "0x07FFF7", "0x07FFF8"),
    ],
    "matmul/expand.py": [("one row too many", "matmul expanded", "rows < matrix.rows", "rows <= matrix.rows")],
    "matmul/gpu.py": [("one token too many", "matmul edges", "tokens - first, size", "tokens - first + 1, size")],
    "matmul/byte_decoders.py": [
        ("Q2_K: a mask in bytes", "moe [1-IQ2", "0x003C003C", "0x003C0038"),
        ("Q4_K: a scale in bytes", "matmul bytes[Q4_K", "[1, 256]", "[1, 255]"),
        ("Q5_K: a fifth bit in bytes", "matmul bytes[Q5_K", "0x10101010", "0x10101000"),
        ("Q6_K: a centre in bytes", "matmul bytes[Q6_K", "1, -128)", "1, -127)"),
    ],
    "matmul/byte_codebooks.py": [
        ("IQ2_XXS: a level in bytes", "moe [1-IQ2", "0xD5E7F8", "0xD5E6F8"),
        ("IQ2_XS: a mask in bytes", "matmul bytes[IQ2_XS", "0x7FC", "0x7F8"),
        ("IQ2_S: high bits in bytes", "matmul bytes[IQ2_S", "& 0xC00", "& 0x400"),
        ("IQ3_XXS: negation in bytes", "matmul bytes[IQ3_XXS", "* 0x01010101", "* 0x02010101"),
        ("IQ3_S: negation in bytes", "matmul bytes[IQ3_S", "0xFEFEFEFE", "0xFEFEFEFF"),
        ("IQ4_XS: a centre in bytes", "matmul bytes[IQ4_XS", "15) - 32", "15) - 31"),
    ],
    "matmul/in_bytes.py": [
        ("inputs staged past the row", "moe [1-IQ2", "passes, steps - 1)", "passes, steps)"),
        ("the largest input overflows", "moe [1-IQ2", "127 * 256", "128 * 256"),
    ],
    "matmul/matvec.py": [
        ("one step too many", "matmul [1-Q2_K", "step + first_step < steps", "step + first_step <= steps"),
        ("inputs staged past the row", "matmul many_rows", "rounds > 1 and whole and", "rounds > 1 and"),
        ("one token too many", "matmul [1-", "(places < tile.size)", "(places <= tile.size)"),
    ],
    "matmul/partial.py": [("one split too few", "router", "np.arange(self.splits)", "np.arange(self.splits - 1)")],
    "matmul/product.py": [
        ("one row too many", "matmul [1-", "self.matrix.rows - 1", "self.matrix.rows"),
        ("a team's last sums lost", "matmul long_rows", "reshape(-1, 4)[i]", "reshape(-1, 4)[i and i - 1]"),
    ],
    "matmul/tiled.py": [
        ("one chunk too many", "matmul [33-Q8", "index + 1 < chunks", "index + 1 <= chunks"),
        ("one token too many", "matmul groups", "mask=places < tile.size", "mask=places <= tile.size"),
        ("columns out of order", "matmul [33-Q8", "// 2 + pair)", "// 2 + (pair ^ 1))"),
        ("a full tile lost", "moe one_expert", "tile.size <= most", "tile.size < most"),
    ],
    "moe/gpu.py": [("slot 0 skipped", "moe skipped", "slot >= 0", "slot > 0")],
    "moe/grouping.py": [("one tile too few", "moe most_tiles", "tile + experts)", "tile + experts - 1)")],
    "paging/fetch_gpu.py": [
        ("one run too many", "paging fetch", "mask=columns < words", "mask=columns <= words"),
        ("a guess of key 0 uncounted", "paging fetch", "own >= 0", "own > 0"),
        ("ahead: key 0 skipped", "paging ahead", "keys_gmem[guess] >= 0", "keys_gmem[guess] > 0"),
    ],
    "paging/guess_gpu.py": [
        ("expert 0 never guessed", "paging guesses", "(expert >= 0)", "(expert > 0)"),
        ("slot 0 guessed again", "paging guesses", "key)[0] < 0", "key)[0] <= 0"),
        ("one guess too many", "paging guesses", "< most_gmem", "<= most_gmem"),
    ],
    "paging/jobs_gpu.py": [
        ("slot 0 given to the host", "paging job", "(slot < 0)", "(slot <= 0)"),
        ("expert 0 never given", "paging job", "(expert >= 0)", "(expert > 0)"),
        ("one pair too many", "paging job", "free & (pairs < picks)", "free & (pairs <= picks)"),
        ("an output taken for late", "paging outputs", "where(lead >= 0", "where(lead > 0"),
        ("the last columns lost", "paging job", "columns < embed", "columns < embed - 4"),
    ],
    "paging/locate_gpu.py": [
        ("one key too many in the log", "paging logs", "me.id < count", "me.id <= count"),
        ("an answer taken for late", "paging waits", "- number >= 0", "- number > 0"),
        ("the last move not awaited", "paging waits", "(1, count + 1,", "(1, count,"),
        ("one cell too many", "paging logs", "me.id < ROUND", "me.id <= ROUND"),
        ("one source too few", "paging locate", "index < count", "index < count - 1"),
    ],
    "paging/place_gpu.py": [
        ("slot 0 taken for a miss", "paging place", "(slots < 0)", "(slots <= 0)"),
        ("one too few for the link", "paging split", "<= quota", "< quota"),
        ("an equal lead taken", "paging split", "(lead > (", "(lead >= ("),
        ("key 0 never evicted", "paging evicted", "evicted >= 0", "evicted > 0"),
        ("one expert too many", "paging place", "mask=mine < experts", "mask=mine <= experts"),
    ],
    "rotary/gpu.py": [("first run not turned", "attention wraps", "first >= 0", "first > 0")],
    "router/gpu.py": [
        ("one expert too many", "router", "experts < count", "experts <= count"),
        ("one token too many", "router", "wanted < tokens", "wanted <= tokens"),
        ("table: last token lost", "router table", "vocab - 1", "vocab - 2"),
    ],
    "rows/gpu.py": [
        ("load: scale's index", "attention 8_bit", "(column + pieces) >> _BLOCK", "(column + pieces + 8) >> _BLOCK"),
        ("store: peak of half a block", "caches True", "_BLOCK_BITS - 2", "_BLOCK_BITS - 3"),
    ],
    "matmul/small.py": [
        ("small: one row too many", "mixer [1-", "matrix.rows - 1", "matrix.rows"),
        ("small: one token too many", "mixer [1-", "x_smem.shape[0] - 1", "x_smem.shape[0]"),
    ],
    "mixer/gpu.py": [("norm: mean of one too many", "mixer [33-", "(1 / embed)", "(1 / (embed + 128))")],
    "mixer/products_gpu.py": [
        ("down: one token too many", "mixer [1-", "(token < tokens)", "(token <= tokens)"),
        ("up: one token too many", "mixer [1-", "(wanted < tokens)", "(wanted <= tokens)"),
        ("first share lost", "mixer [1-", "places >= rank", "places > rank"),
        ("one share too many", "mixer [1-", "places < rank + count", "places <= rank + count"),
    ],
    "router/shared_gpu.py": [("shared: one token too many", "router beside", "token < tokens", "token <= tokens")],
    "sparse/gather_gpu.py": [
        ("one key too many", "sparse split", "TILE_KEYS < count", "TILE_KEYS <= count"),
        ("one entry too many from a block", "sparse split", "entries < in_blocks", "entries <= in_blocks"),
        ("last tile not fetched", "sparse whole", "lap + 1 < laps", "lap + 2 < laps"),
        ("first late position lost", "sparse masked", "position >= reach", "position > reach"),
    ],
    "sparse/masked_gpu.py": [
        ("one key too many", "sparse masked", "> np.arange(float", ">= np.arange(float"),
        ("tile of one key not staged", "sparse masked", "TILE_KEYS <= last", "TILE_KEYS < last"),
        ("one head too many", "sparse masked", "real = wanted <", "real = wanted <="),
    ],
    "sparse/records_gpu.py": [
        ("one token too many stored", "records store", "step < length", "step <= length"),
        ("one run too many", "records stage", "starts < _words(ref)", "starts <= _words(ref)"),
    ],
    "sparse/scores_gpu.py": [("one run too many", "sparse scores", "places < count", "places <= count")],
    "sparse/update_gpu.py": [
        ("one run too many turned", "sparse update", "near < 2 * half", "near <= 2 * half"),
        ("block pooled early", "sparse update", "0] < length", "0] <= length"),
        ("one block too many", "sparse update", "index < capacity", "index <= capacity"),
        ("first raw key lost", "sparse update", "last_steps >= 0", "last_steps > 0"),
    ],
}  # fmt: skip
OFF_BY_ONE = [Mutant(name, file, *rest) for file, rows in _OFF_BY_ONE.items() for name, *rest in rows]

_WAIT = re.compile(r"^ +(?:simt\.)?((?:barrier|await_copies)\((?:for_mma=True)?\))", re.MULTILINE)
_WAITING = {
    "attention/gpu.py": "attention prefill",
    "attention/softmax.py": "attention prefill",
    "delta/decode_gpu.py": "delta decode",
    "delta/prefill_gpu.py": "delta prefill",
    "delta/spans_gpu.py": "delta prefill",
    "indexer/gpu.py": "indexer",
    "indexer/top_gpu.py": "indexer top_rows",
    "matmul/expand.py": "matmul expanded[IQ2",
    "matmul/in_bytes.py": "moe [1-IQ2",
    "matmul/matvec.py": "matmul [1-IQ2",
    "matmul/product.py": "matmul long_rows",
    "matmul/tiled.py": "matmul [33-Q8",
    "paging/jobs_gpu.py": "paging job",
    "paging/place_gpu.py": "paging place",
    "simt/collective.py": "hyper",
    "mixer/products_gpu.py": "mixer [1-",
    "router/shared_gpu.py": "router beside",
    "sparse/masked_gpu.py": "sparse masked",
    "sparse/update_gpu.py": "sparse update",
}


def missing_waits() -> list[Mutant]:
    """Each call of `barrier` or `await_copies` taken out; and each of the second left as a mere barrier."""
    mutants = []
    for path in sorted(KERNELS.rglob("*.py")):
        file, source = path.relative_to(KERNELS).as_posix(), path.read_text()
        for call in _WAIT.finditer(source):
            before, line = source[: call.start()], source.count("\n", 0, call.start()) + 1
            for stand_in in ["pass"] + ["simt.barrier()"] * ("await" in call[1]):
                name = f"line {line}: {call[1]} → {stand_in}"
                wrong = call[0].replace(call[0].strip(), stand_in)
                mutants.append(Mutant(name, file, _WAITING[file], before + call[0], before + wrong))
    return mutants
