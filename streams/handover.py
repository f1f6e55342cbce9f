"""How a lane passes from one holder to the next. Only this takes a lock.

Two threads that might miss each other both publish their own change first, and then look for the
other's, so that at least one of them sees both.
"""

import os
import threading
from collections.abc import Sequence

from millstream.streams.node import Gate, Lane, Node
from millstream.streams.work import HOLD, Work

# One for all devices, since a lane can wait for another device's task.
lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )


def claim(lane: Lane) -> bool:
    """After appending to a lane that looked idle: whether the caller now holds it."""
    with lock:
        claimed, lane.idle = lane.idle, False
        lane.core.busy[lane] = None
    return claimed


def rest(lane: Lane) -> bool:
    """Make a lane idle, unless a task has just come."""
    with lock:
        lane.idle = True  # Before looking again: a submit appends, and then reads this.
        if lane.queue:
            lane.idle = False
            return False
        if not lane.flying:
            lane.core.busy.pop(lane, None)
        return True


def land(lane: Lane) -> None:
    """The lane's oldest issued task has completed."""
    assert lane.flying
    with lock:
        lane.flying.popleft()
        if lane.idle and not lane.flying:
            lane.core.busy.pop(lane, None)


def pass_on(lanes: Sequence[Lane]) -> None:
    """Give up lanes that the caller holds but won't run."""
    for lane in lanes:
        if lane.queue or not rest(lane):
            lane.core.executor.wake(lane)


def block(lane: Lane, dep: Node, *, issued_will_do: bool) -> bool:
    """Leave the lane with `dep`, unless it turns out that it needn't wait."""
    issued_will_do = issued_will_do and dep.lane.core is lane.core
    with lock:
        if lane.core.closing and is_foreign(dep, lane):
            return False
        if dep.blocked is None:
            dep.blocked = []
        dep.blocked.append(lane)
        # Whoever ends `dep` says so, and then looks for lanes.
        if dep.done or (issued_will_do and dep.issued):
            dep.blocked.pop()
            return False
        lane.blocker = dep
    if lane.core.on_block is not None:
        lane.core.on_block(lane)
    return True


def unblock(node: Node) -> Sequence[Lane]:
    """Take the lanes that were left with a task."""
    with lock:
        lanes, node.blocked = node.blocked or (), None
        for lane in lanes:
            lane.blocker = None
    return lanes


def unblock_from_foreign(lane: Lane) -> bool:
    """Take the lane back, if it was left with something that its device can't end."""
    with lock:
        dep = lane.blocker
        if not (isinstance(dep, Node) and is_foreign(dep, lane) and dep.blocked):
            return False
        dep.blocked.remove(lane)
        lane.blocker = None
        return True


def is_foreign(dep: Node, lane: Lane) -> bool:
    return dep.lane.core is not lane.core or dep.label is HOLD


def enter_gates(node: Node, work: Work) -> bool:
    """Pass the task's gates, or else leave its lane with the first that is full."""
    with lock:
        for gate in _gates(node, work):
            if not gate.enter(node):
                node.lane.blocker = gate
                break
        else:
            return True
    if node.lane.core.on_block is not None:
        node.lane.core.on_block(node.lane)
    return False


def leave_gates(node: Node, work: Work) -> list[Lane]:
    """Take the lanes whose turn it now is."""
    with lock:
        lanes = [heir.lane for gate in _gates(node, work) if (heir := gate.leave(node))]
        for lane in lanes:
            lane.blocker = None
    return lanes


def _gates(node: Node, work: Work) -> Sequence[Gate]:
    return work.gates if node.lane.gate is None else (node.lane.gate, *work.gates)
