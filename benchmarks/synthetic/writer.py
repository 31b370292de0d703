"""Writing the file, from several threads."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.synthetic.blocks import chunk_bytes, chunks
from benchmarks.synthetic.header import aligned, pack_header
from benchmarks.synthetic.metadata import metadata
from benchmarks.synthetic.shapes import Shape
from benchmarks.synthetic.tensors import Tensor, model_tensors


def storage_name(name: str, alias: int | None) -> str:
    """The tensor whose bytes `name` uses: with `alias`, layer i has the experts of i % alias."""
    if alias is None or not name.endswith("_exps.weight"):
        return name
    _, layer, rest = name.split(".", 2)
    return f"blk.{int(layer) % alias}.{rest}"


def write_model(path: Path, s: Shape, seed: int, alias: int | None, threads: int) -> int:
    """Writes the file and returns its size. It appears under `path` only when complete."""
    tensors = list(model_tensors(s))
    stored = [t for t in tensors if storage_name(t.name, alias) == t.name]
    offsets, end = {}, 0
    for t in stored:
        offsets[t.name] = end
        end += aligned(t.nbytes)
    entries = [(t, offsets[storage_name(t.name, alias)]) for t in tensors]
    header = pack_header(metadata(s, seed), entries)

    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file, ThreadPoolExecutor(threads) as pool:
            file.write(header)
            file.truncate(len(header) + end)

            def write_chunk(job: tuple[Tensor, range]) -> None:
                t, blocks = job
                data = chunk_bytes(s, seed, t, blocks).data
                at = len(header) + offsets[t.name] + blocks.start * t.format.block_bytes
                while data:
                    written = os.pwrite(file.fileno(), data, at)
                    data, at = data[written:], at + written

            list(pool.map(write_chunk, [(t, blocks) for t in stored for blocks in chunks(t)]))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return len(header) + end
