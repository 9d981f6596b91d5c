"""What the queues and the array wait for, cycle by cycle."""

from __future__ import annotations

from enum import IntEnum

import numpy as np

from gemmate.devices.activity import Activity, QueueActivity, Steps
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
}

_MEET_CYCLES = 1
"""From a count of retired instructions to the token that it meets."""
_ISSUE_CYCLES = 1
"""From there to the stage that takes the instruction."""

_WORK = {
    Stage.LOAD: State.INPUTS,
    Stage.WEIGHTS: State.WEIGHTS,
    Stage.COMPUTE: State.PIPELINE,
    Stage.STORE: State.STORES,
    Stage.FETCH: State.FETCH,
}


def awaited(queue: QueueActivity) -> Steps:
    """The stage that the next instruction waits for; fetch, if no token holds it.

    Of several open tokens, the one that is met last counts: without the others, the wait would be
    as long.
    """
    waiting = queue.waiting
    steps = np.arange(len(waiting.values))
    met = []
    for other in QUEUES:
        is_open = waiting.values >> other & 1
        met.append(np.minimum.accumulate(np.where(is_open, len(steps), steps)[::-1])[::-1])
    return Steps(waiting.starts, np.where(waiting.values, np.argmax(met, axis=0), Stage.FETCH))


def array_states(activity: Activity) -> Steps:
    """The array's ``State``. A wait for a stage that is idle goes to what that stage waits for."""
    queues = activity.queues
    work = np.array([_WORK[stage] for stage in Stage])

    def state(has_step: Array, may_step: Array, cause: Array) -> Array:
        return np.where(has_step, np.where(may_step, State.BUSY, State.PIPELINE), work[cause])

    def first_at_work(stage: Array, *passes: Array) -> Array:
        onward = np.stack([*passes, np.full_like(stage, Stage.FETCH)])
        for _ in QUEUES:
            stage = onward[stage, np.arange(len(stage))]
        return stage

    passes = [_passes_on(stage, queues[stage]) for stage in QUEUES]
    cause = Steps.of(first_at_work, _compute_awaits(queues[Stage.COMPUTE]), *passes)
    return Steps.of(state, activity.has_step, activity.may_step, cause)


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
