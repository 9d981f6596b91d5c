"""The tests that suit any config, and need no more than its rig. The quickest come first."""

from __future__ import annotations

from collections.abc import Callable

from . import extremes, faults, pressure, races, registers, timeouts
from .bench import Hardware

DIRECTED_TESTS: list[Callable[[Hardware], None]] = [
    faults.full_job_queue,
    pressure.empty_jobs,
    timeouts.slow_ports,
    timeouts.late_closing_write,
    timeouts.silence_after_a_fault,
    faults.aborts_with_jobs_waiting,
    faults.abort_races_a_fault,
    registers.every_control_address,
    faults.bad_descriptors,
    faults.unmet_tokens,
    pressure.full_queues,
    timeouts.silent_ports,
    faults.illegal_instructions,
    faults.abort_at_each_cycle,
    faults.reset_at_each_cycle,
    faults.error_on_each_beat,
    faults.edges_of_regions_and_buffers,
    extremes.every_extreme,
    races.weakened_streams_stay_exact,
]
