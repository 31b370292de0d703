"""Cases that need four devices, for which `test_devices.py` starts a process. To run some by themselves:

JAX_NUM_CPU_DEVICES=4 JAX_PLATFORMS=cpu pytest -n0 tests/runtime/split/on_four_devices.py -k NAME
"""

import contextlib
import dataclasses
import itertools
import subprocess
import sys
import threading
from unittest import mock

import jax
import numpy as np
import pytest

from benchmarks.synthetic import SHAPES, write_draft
from ds4jax import Ds4jaxError
from ds4jax.messages import ON_DEVICE
from ds4jax.options import DraftOptions
from ds4jax.runtime.stage import Stage
from ds4jax.scheduler.metrics import ExpertMetrics
from tests.memory.answers import Answer, answers, assert_greedy, scheduler_for
from tests.model_files import rewrite_gguf, write_deepseek, write_granite, write_v41
from tests.qwen_files import qwen_weights, write_qwen
from tests.runtime.split.shared import TOKENS, load, load_and_weigh, on_loopback, programs_for_any_device

# With a pool for each layer, a layer has the same program however the model is split, so it is compiled once.
POOLS = {"blk.[01].ffn_down_exps.weight": "F16", "blk.[02].ffn_[gu]*_exps.weight": "F16", "*_exps.weight": "F32"}
SHAPE = {"hash_layers": 3, "window": 8, "experts": 7, "experts_used": 2, "expert_dim": 256}


@pytest.fixture(scope="module", autouse=True)
def compiled_once(program_cache):
    with programs_for_any_device():
        yield


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Of four layers. A later card has a layer that routes by token, and the one with the n-gram table."""
    plain, folders = (
        tmp_path_factory.mktemp("plain"),
        {n: tmp_path_factory.mktemp(n, False) for n in ("deepseek", "qwen")},
    )
    with mock.patch.object(type(SHAPES["tiny"]), "ratios", [0] * 4):  # compressors are slow to compile
        deepseek = write_deepseek(plain / "deepseek.gguf", layers=4, **SHAPE)
    weights = qwen_weights()
    for name in [name for name in weights if name.startswith("blk.")]:
        later = f"blk.{int(name[4]) + 2}{name[5:]}"
        weights[later] = weights.pop(name) if "ple_" in name else weights[name][::-1].copy()
    qwen, table = write_qwen(
        plain, weights, {"block_count": 4, "attention.compress_ratios": [0, 4] * 2, "ple.layers": [2]}
    )
    table.rename(folders["qwen"] / table.name)
    once = {"deepseek4.hyper_connection.sinkhorn_iterations": 1}
    return {
        "deepseek": rewrite_gguf(deepseek, folders["deepseek"] / deepseek.name, retype=POOLS, set_keys=once)[0],
        "qwen": rewrite_gguf(qwen, folders["qwen"] / qwen.name, retype=POOLS)[0],
    }


@pytest.fixture(scope="module")
def whole(models):
    return {name: load(path) for name, path in models.items()}


@pytest.fixture(scope="module")
def want(whole):
    return {name: engine.logits(TOKENS) for name, engine in whole.items()}


def text(seed, length):
    return np.random.default_rng(seed).integers(4, 320, length).tolist()


def shares(whole, spans):
    """The bytes of weights and of state that belong to each span of layers, as one device has them."""

    def size(tree):
        return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))

    model, layers = whole.model, whole.new_state().layers
    weights = [size((block, pool)) + 4 for block, pool in zip(model.blocks, whole.pools, strict=True)]  # and its number
    weights[0], weights[-1] = weights[0] + size(model.embed), weights[-1] + size(model.head)
    return np.array([[sum(weights[start:stop]), size(layers[start:stop])] for start, stop in spans])


@pytest.mark.parametrize(("split", "spans"), [(2, [(0, 2), (2, 4)]), ("auto", [(0, 1), (1, 2), (2, 3), (3, 4)])])
@pytest.mark.parametrize("name", ["deepseek", "qwen"])
def test_cards_hold_their_shares_and_overlap_and_give_the_logits_of_one(models, whole, want, name, split, spans):
    """Each chunk waits on the second card for the next to reach the first."""
    engine, held = load_and_weigh(models[name], layer_split=split)
    own = shares(whole[name], spans)
    own[-1, 1] += 4  # the position
    assert held == [*own.tolist(), *[[0, 0]] * (4 - len(spans))]

    meeting, seen, prefill = threading.Barrier(2, timeout=200), [0] * len(spans), Stage.prefill

    def meet(stage, *arguments, **named):
        seen[index := stage.device.id] += 1
        if index < 2 and 1 < seen[index] + index <= len(TOKENS):
            meeting.wait()
        return prefill(stage, *arguments, **named)

    with mock.patch.object(Stage, "prefill", meet):
        np.testing.assert_array_equal(engine.logits(TOKENS), want[name])
    assert np.isfinite(want[name]).all() and seen == [len(TOKENS)] * len(spans)
    with pytest.raises(Ds4jaxError, match="no single module"):
        _ = engine.model


def test_v41s_rows_stay_with_their_readers_and_its_choices_travel(tmp_path):
    """The second card's last two layers run only on the end of the prompt."""
    path, tokens = write_v41(tmp_path / "v41.gguf", window=3), text(0, 30)
    with pytest.raises(Ds4jaxError, match=r"cannot be at layer 3: .* can begin only at layer 1 to 2$"):
        load(path, layer_split=3)
    want = load(path).logits(tokens)[-1]
    np.testing.assert_array_equal(load(path, layer_split=2).session().prefill(tokens), want)


def test_keys_and_values_in_ram_give_the_logits_and_the_saved_file_of_one_card(models, whole, want, tmp_path):
    """The first card has no attention layer."""
    engine = load(models["qwen"], layer_split="1,2", kv_resident=8)
    assert [card.plan.kv_resident for card in engine.loaded.plan.stages] == [None, 8, 8]
    for name, one in (("split", engine), ("whole", whole["qwen"])):
        (session := one.session()).prefill(TOKENS[:-1])
        session.save(tmp_path / name)
    assert (tmp_path / "split").read_bytes() == (tmp_path / "whole").read_bytes()
    engine.session().prefill(TOKENS[::-1])  # over what the RAM held
    np.testing.assert_array_equal(engine.restore(tmp_path / "whole").decode(TOKENS[-1]), want["qwen"][-1])


def in_two_processes(folder, *arguments):
    address, settings = on_loopback()
    with contextlib.ExitStack() as stack:
        processes = []
        for number in "01":
            command = [sys.executable, "-m", "tests.runtime.split.process", address, number, folder, *arguments]
            processes.append(stack.enter_context(subprocess.Popen(command, env=settings)))
            stack.callback(processes[-1].kill)
        assert [process.wait(400) for process in processes] == [0, 0]
    return [dict(np.load(folder / f"found{number}.npz")) for number in "01"]


def test_two_processes_hold_their_shares_and_give_the_logits_of_one(models, whole, want, tmp_path):
    for found, span in zip(in_two_processes(tmp_path, "logits", *models.values()), [(0, 2), (2, 4)], strict=True):
        for name, logits in want.items():
            np.testing.assert_array_equal(found[name], logits)
            np.testing.assert_array_equal(found[f"{name} bytes"] - [0, 4], shares(whole[name], [span]))


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    """Its head is tied to its embedding. The first card is resident, and the second streams."""
    folder = write_granite(tmp_path_factory.mktemp("granite"), num_hidden_layers=3)
    engine = load(folder, layer_split=1, expert_cache=10, parallel=2)
    assert [card.plan.streaming for card in engine.loaded.plan.stages] == [False, True]
    return engine


def answer(engine, **options):
    list(generation := engine.generate("ababababab", raw=True, max_tokens=12, temperature=0, **options))
    return generation


class TestFurther:
    def test_processes_share_files_and_seeds_and_fail_together(self, models, whole, want, tmp_path):
        first, second = in_two_processes(tmp_path, "further", models["qwen"])
        np.testing.assert_equal(first, second)
        assert len(first["tokens"]) and "one process" in str(first["head"]) and "same" in str(first["unlike"])
        assert str(first["missing"]).startswith("in process 1: ") and "absent.gguf" in str(first["missing"])
        assert "cannot be saved" in str(first["unwritable"]) and first["failed"] == "in process 0: OSError: lost"
        (session := whole["qwen"].session()).prefill(TOKENS[:-1])
        session.save(tmp_path / "whole")
        assert (tmp_path / "whole").read_bytes() == (tmp_path / "saved0").read_bytes()
        np.testing.assert_array_equal(first["restored"], want["qwen"][-1])
        np.testing.assert_array_equal(first["rewound"], want["qwen"][4])
        scores = whole["qwen"].score([(TOKENS[:3], TOKENS[3:]), (TOKENS[:3], TOKENS[:1])])
        np.testing.assert_array_equal(first["scores"], scores)

    def test_the_scheduler_batches_and_reuses_prefixes(self, granite):
        scheduler, prompts = scheduler_for(granite, 2), [text(0, 36), text(1, 5)]
        for prompt, found in zip(prompts, answers(scheduler, prompts, 6), strict=True):
            assert_greedy(granite, prompt, found.tokens)
        for again in answers(scheduler, prompts[:1] * 2, 6):
            assert_greedy(granite, prompts[0], again.tokens)
            assert again.sequence.cached == 35
        assert (ExpertMetrics(granite.loaded).tiers[0] == ON_DEVICE).all() and granite.traffic.from_disk

    @pytest.mark.parametrize("ahead", [False, True])
    def test_the_steps_of_several_clients_overlap_across_the_cards(self, granite, monkeypatch, ahead):
        """Until the last round, the second card waits in each step for the first to begin another client's."""
        scheduler, prompts = scheduler_for(granite, 2), [text(2, 2), text(3, 2)]
        pair = [Answer(scheduler, prompt, 6) for prompt in prompts]
        while not all(one.sequence.decoding for one in pair):
            scheduler.step(pause=True)
        meeting, seen, decode = threading.Barrier(2, timeout=60), [0, 0], Stage.decode

        def meet(stage, *arguments):
            seen[index := stage.device.id] += 1
            if 1 < seen[index] + index <= 6:
                meeting.wait()
            return decode(stage, *arguments)

        monkeypatch.setattr(granite.loaded, "runs_ahead", ahead)
        with mock.patch.object(Stage, "decode", meet):
            while not scheduler.idle:
                scheduler.step()
        for prompt, one in zip(prompts, pair, strict=True):
            assert len(one.tokens) == 6 < min(seen)
            assert_greedy(granite, prompt, one.tokens)

    def test_groups_of_several_clients_with_drafts_come_and_go(self, granite):
        scheduler = scheduler_for(granite, 4, DraftOptions(3, 0))
        prompts = [(text(seed, 3) * 4)[seed:] for seed in range(6)]
        every = [Answer(scheduler, prompt, 5 + 3 * seed) for seed, prompt in enumerate(prompts)]
        while not scheduler.idle:
            scheduler.step()
        for seed, (prompt, one) in enumerate(zip(prompts, every, strict=True)):
            assert len(one.tokens) == 5 + 3 * seed
            assert_greedy(granite, prompt, one.tokens)

    def test_whole_programs_and_drafts_give_the_plain_answer(self, granite, monkeypatch):
        plain = answer(granite).tokens
        for stage in granite.loaded.pipeline.stages.values():
            monkeypatch.setattr(stage, "whole", True)  # as on a GPU
        assert answer(granite).tokens == plain
        drafted = answer(granite, spec=2, spec_min_p=0)
        assert drafted.tokens == plain and drafted.drafted
        batch = granite.generate_batch(["ababababab"] * 2, raw=True, max_tokens=12, temperature=0)
        assert [(list(each), each.tokens)[1] for each in batch] == [plain] * 2

    def test_a_draft_head_runs_on_the_last_card(self, tmp_path):
        shape = SHAPE | {"layers": 2, "hash_layers": 0}
        write_draft(draft := tmp_path / "draft.gguf", dataclasses.replace(SHAPES["tiny"], **shape), seed=2, threads=2)
        engine = load(write_deepseek(tmp_path / "model.gguf", **shape), layer_split=1, mtp=draft)
        prompt, scheduler = text(0, 5), scheduler_for(engine, 1, DraftOptions(2, 0))
        (found,) = answers(scheduler, [prompt], 12, forced_acceptance=0.0)  # or else it would not pay to draft
        assert found.sequence.drafted
        assert_greedy(engine, prompt, found.tokens)

    def test_a_later_card_loads_experts_ahead_and_survives_running_out_of_memory(self, tmp_path):
        folder, tokens = write_granite(tmp_path, num_hidden_layers=4), text(0, 400)
        options = {"context": 512, "prefill_chunk": 128}
        want, engine = load(folder, **options).logits(tokens), load(folder, layer_split=2, expert_cache=12, **options)
        layers = engine.loaded.pipeline.stages[1].layers
        runs = itertools.chain([layers.run, mock.Mock(side_effect=MemoryError)], itertools.repeat(layers.run))
        layers.run = lambda *arguments, **options: next(runs)(*arguments, **options)
        with pytest.warns(UserWarning, match="going on with 32"):
            np.testing.assert_allclose(engine.logits(tokens), want, atol=1e-4, equal_nan=False)  # sums' order differs
