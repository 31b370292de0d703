from ds4jax.experts.slots import Slots

A, B, C = (0, 0), (0, 1), (1, 0)


def filled(*keys):
    slots = Slots(len(keys))
    for key in keys:
        slots.commit(key, slots.claim())
    return slots


def test_empty_slots_are_given_out_in_order():
    assert filled(A, B, C).find([A, B, C, (9, 9)]) == {A: 0, B: 1, C: 2}


def test_the_least_recently_used_gives_way():
    slots = filled(A, B, C)
    slots.find([A])
    assert [slots.claim(), slots.claim()] == [1, 2]
    assert slots.find([A, B, C]) == {A: 0}


def test_a_released_slot_holds_nothing_and_is_used_first():
    slots = filled(A, B)
    slots.release(slots.claim())
    assert slots.claim() == 0
    assert slots.find([A, B]) == {B: 1}


def test_clear_forgets_everything():
    slots = filled(A, B)
    slots.clear()
    assert not slots.find([A, B])
    assert [slots.claim(), slots.claim()] == [0, 1]
