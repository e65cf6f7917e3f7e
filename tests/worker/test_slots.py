"""Whatever passes do with their requests, the slots are counted right, and none is idle while a request waits."""

from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from django_durable.worker.slots import Share, Slots

ACTIONS = st.sampled_from(["request", "request", "release", "keep", "let_go", "refuse", "release_all"])


def share_of(slots, priority=0):
    return Share(slots, SimpleNamespace(run=SimpleNamespace(priority=priority)))


@given(st.integers(1, 3), st.lists(st.tuples(ACTIONS, st.integers(0, 3), st.integers(0, 20)), max_size=60))
def test_slots_are_conserved(count, actions):
    slots, answered = Slots(count), []
    shares, made = [share_of(slots, each % 2) for each in range(4)], []
    for action, which, index in actions:
        if action == "request":
            made.append(slots.request(shares[which], answered.append))
        elif action != "release":
            getattr(slots, action)(shares[which])
        elif made:
            made[index % len(made)].release()
        assert slots.used == sum(each.held for each in shares) <= count
        assert slots.waiters == {each for each in shares if each.waiting}
        assert slots.holders == {each for each in shares if each.held}
        assert slots.is_full or not slots.waiters
        assert not any(each.waiting and each.held and not each.in_use for each in shares)
    assert len(answered) == len(set(answered)) == sum(each.is_granted or each.is_refused for each in made)
    for each in shares * 2:
        slots.release_all(each)
    assert slots.used == 0


def test_a_free_slot_goes_by_priority_and_then_to_the_run_with_the_fewest():
    slots, order = Slots(4), []
    shares = {"wide": share_of(slots), "narrow": share_of(slots), "urgent": share_of(slots, 1)}
    held = [slots.request(shares["wide"], lambda request: None) for _ in range(4)]
    for name, share in shares.items():
        slots.request(share, lambda request, name=name: order.append(name))
    for each in held[:3]:
        each.release()
    assert order == ["urgent", "narrow", "wide"]
