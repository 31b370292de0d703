import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

from ds4jax.models.base import Batch
from ds4jax.runtime import programs, steps
from ds4jax.runtime.allocator import MAX_TRIES, Replay, fenced


def allocator(addresses):
    return (SimpleNamespace(address=a, unsafe_buffer_pointer=lambda a=a: a) for a in addresses).__next__


def test_a_buffer_is_fenced_in_once_the_small_gaps_are_full():
    buffer, fences = fenced(allocator([9000, 512, 1024, 4096, 4608, 5120]), 500)
    assert [x.address for x in (buffer, *fences)] == [4608, 4096, 5120]


def test_scattered_buffers_leave_one_without_fences():
    buffer, fences = fenced(allocator(range(0, 10**6, 1024)), 500)
    assert (buffer.address, fences) == (1024 * (MAX_TRIES - 1), [])


def test_a_program_with_a_callback_is_compiled_once_and_its_arguments_cost_no_python(caplog):
    def python_calls(count):
        def step(fixed, carried, inputs):
            return jax.pure_callback(lambda x: x, carried, carried + sum(fixed)), (2 * inputs, jnp.asarray(1.0))

        fixed, carried, calls = [jnp.ones(2) for _ in range(count)], jnp.zeros(2), []
        caplog.clear()
        replay = Replay(step, (fixed, carried, jnp.asarray(0)), programs.STEPPING)
        for number in (3, np.int32(3), jnp.asarray(3)):  # weak types, in and out, make no other program
            carried, _ = replay(fixed, carried, number)
        sys.setprofile(lambda _, event, __: calls.append(event))
        carried, (doubled, _) = replay(fixed, carried, np.int32(4))
        sys.setprofile(None)
        assert (carried.tolist(), doubled) == ([4 * count] * 2, 8)
        assert caplog.text.count("Finished XLA compilation of jit(replayed)") == 1
        return calls.count("call")

    caplog.set_level("DEBUG", "jax._src.dispatch")
    assert python_calls(40) < python_calls(1) + 39


def test_a_step_in_parts_gives_the_same_output(tiny_engine, monkeypatch):
    def step(in_parts):
        batch = Batch(np.int32([[5]]), np.int32([0]), np.int32([1]))
        run = jax.jit(lambda *args: steps.run_model(*args, in_parts=in_parts)[0])
        return run(tiny_engine.model, tiny_engine.pools, tiny_engine.new_state().layers, batch)

    monkeypatch.setattr(steps, "PART_ENDS", (1,))
    np.testing.assert_allclose(step(True), step(False), atol=1e-5)
