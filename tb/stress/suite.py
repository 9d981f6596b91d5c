"""The tests that suit any config, and need no more than its rig. The quickest come first."""

from __future__ import annotations

from collections.abc import Callable

from gemmate_hw.spec.config import Config

from . import banks, extremes, faults, pressure, races, registers, teams, timeouts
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
"""On several cores, their jobs take all of them."""

CORES_TESTS: list[Callable[[Hardware], None]] = [
    teams.teams_of_each_size,
    teams.bad_followers,
    teams.deadlocks,
    teams.long_rests,
    banks.only_the_first_core_leads,
    banks.loan_of_a_faulted_core,
    banks.busy_neighbour,
    banks.loan_races_an_own_job,
    banks.abort_before_a_loan,
    banks.unrelated_jobs,
]
"""These need several cores."""


def directed_tests(config: Config) -> list[Callable[[Hardware], None]]:
    return CORES_TESTS * (config.cores > 1) + DIRECTED_TESTS
