"""What the queues and the array wait for, cycle by cycle."""

from __future__ import annotations

from enum import IntEnum

import numpy as np

from gemmate.devices.activity import Activity, CoreActivity, QueueActivity, Steps
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.geometry import QUEUES, Stage


class State(IntEnum):
    """The array is busy, or else waits for one of the rest."""

    BUSY = 0
    INPUTS = 1
    WEIGHTS = 2
    STORES = 3
    PIPELINE = 4
    FETCH = 5
    CORES = 6
    UNUSED = 7

    @property
    def label(self) -> str:
        return self.name.lower()


MEANINGS = {
    State.BUSY: "The array takes a step, with all its lanes in use or not",
    State.INPUTS: "Activations, residuals or partial sums are being loaded or filled",
    State.WEIGHTS: "Weights, scales or tables are being loaded",
    State.STORES: "A store has to free its buffer, feed a load, or end the job",
    State.PIPELINE: "Earlier sums have to leave the array or the epilogue",
    State.FETCH: "The next instruction is being fetched or decoded",
    State.CORES: "Another core has to meet a token, or end its share of the job",
    State.UNUSED: "The job does not take the core",
}

PEER = len(Stage)
"""Stands beside the stages for a queue of another core."""

_MEET_CYCLES = 1
"""From a count of retired instructions to the token that it meets."""
_ISSUE_CYCLES = 1
"""From there to the stage that takes the instruction."""

_WORK: dict[int, State] = {
    Stage.LOAD: State.INPUTS,
    Stage.WEIGHTS: State.WEIGHTS,
    Stage.COMPUTE: State.PIPELINE,
    Stage.STORE: State.STORES,
    Stage.FETCH: State.FETCH,
    PEER: State.CORES,
}


def states_of(cores: int) -> list[State]:
    """Those that a config of so many cores has."""
    return [state for state in State if cores > 1 or state < State.CORES]


def awaited(queue: QueueActivity) -> Steps:
    """The stage or the ``PEER`` that the next instruction waits for; fetch, if no token holds it.

    Of several open tokens, the one that is met last counts: without the others, the wait would be
    as long.
    """
    waiting = queue.waiting
    steps = np.arange(len(waiting.values))
    others, met = np.array([*QUEUES, PEER]), []
    for bit in range(len(others)):
        is_open = waiting.values >> bit & 1
        met.append(np.minimum.accumulate(np.where(is_open, len(steps), steps)[::-1])[::-1])
    last = others[np.argmax(met, axis=0)]
    return Steps(waiting.starts, np.where(waiting.values, last, Stage.FETCH))


def array_states(activity: Activity) -> list[Steps]:
    """The ``State`` of each array of the job. One that has ended its share waits for the rest."""
    ends = [max(int(q.retired.starts[-1]) for q in core.queues.values()) for core in activity.cores]

    def until_all_end(states: Steps, end: int) -> Steps:
        early = Steps(np.array([0, end]), np.array([False, end < max(ends)]))
        return Steps.of(lambda state, rests: np.where(rests, State.CORES, state), states, early)

    return list(map(until_all_end, map(_own_states, activity.cores), ends))


def _own_states(core: CoreActivity) -> Steps:
    """A wait for a stage that is idle goes to what that stage waits for."""
    queues = core.queues
    work = np.array([_WORK[stage] for stage in (*Stage, PEER)])

    def state(has_step: Array, may_step: Array, cause: Array) -> Array:
        return np.where(has_step, np.where(may_step, State.BUSY, State.PIPELINE), work[cause])

    def first_at_work(stage: Array, *passes: Array) -> Array:
        onward = np.stack([*passes, np.full_like(stage, Stage.FETCH), np.full_like(stage, PEER)])
        for _ in QUEUES:
            stage = onward[stage, np.arange(len(stage))]
        return stage

    passes = [_passes_on(stage, queues[stage]) for stage in QUEUES]
    cause = Steps.of(first_at_work, _compute_awaits(queues[Stage.COMPUTE]), *passes)
    return Steps.of(state, core.has_step, core.may_step, cause)


def _passes_on(stage: Stage, queue: QueueActivity) -> Steps:
    """The stage itself until the others can act on its work, and then the one that it waits for."""
    return Steps.of(
        lambda busy, was_busy, other: np.where(busy | was_busy, stage, other),
        queue.busy,
        queue.busy.delayed(_MEET_CYCLES + _ISSUE_CYCLES),
        _awaited_until_issue(queue),
    )


def _compute_awaits(compute: QueueActivity) -> Steps:
    """With no instruction left, it waits for the stores that end the job."""
    return Steps.of(
        lambda issued, other: np.where(issued == compute.issued.values[-1], Stage.STORE, other),
        compute.issued,
        _awaited_until_issue(compute),
    )


def _awaited_until_issue(queue: QueueActivity) -> Steps:
    def lingering(now: Array, before: Array) -> Array:
        return np.where(now == Stage.FETCH, before, now)

    other = awaited(queue)
    return Steps.of(lingering, other, other.delayed(_ISSUE_CYCLES))
