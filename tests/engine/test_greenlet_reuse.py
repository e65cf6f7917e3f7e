"""The stacks that a thread keeps from pass to pass."""

from django_durable.engine import stacks


def room(depth=0):
    try:
        return room(depth + 1)
    except RecursionError:
        return depth


def test_passes_with_many_branches_do_not_use_up_a_threads_room_for_recursion():
    rooms = []

    def one_pass():
        rooms.append(room())
        branches = [stacks.Stack(stacks.leave) for _ in range(40)]
        for each in branches * 2:
            each.resume()

    with stacks.reused():
        for _ in range(100):
            stacks.Stack(one_pass).resume()
    assert max(rooms) - min(rooms) < 20
