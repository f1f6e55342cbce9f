"""What must hold of an engine whenever none of its tasks is moving."""

from millstream.streams.engine.work import DROPPED, ISSUED, QUEUED


def validate(device):
    """Workers may be ending tasks meanwhile, so it passes if any one look is consistent."""
    for _ in range(100):
        before = device.engine.counts()
        problem = _problem(device.engine)
        if problem is None or device.engine.counts() == before:
            break
    assert problem is None


def _problem(engine):
    lanes = {lane: lane.unfinished() for lane in engine.busy_lanes()}
    for lane, nodes in lanes.items():
        counted = [node for node in nodes if node.counted]
        if (lane.tasks, lane.nbytes) != (len(counted), sum(node.nbytes for node in counted)):
            return f"The backlog of {lane.track.name!r} is off."
        if lane.serial:
            behind = [node for node in nodes if node.state < ISSUED][1:]
            if any(node.state not in (QUEUED, DROPPED) for node in behind):
                return f"A task of {lane.track.name!r} has started out of turn."
    if sum(lane.tasks for lane in lanes) != engine.counts()[1]:
        return "The counts disagree."
    return None
