"""The totals that end ``make regress``."""


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.stats.get("passed", [])
    runs = [run for report in reports if "programs" in (run := dict(report.user_properties))]
    if runs:
        totals = ", ".join(f"{sum(run[key] for run in runs):,} {key}" for key in runs[0])
        terminalreporter.write_line(f"Equal to the golden device on {len(runs)} configs: {totals}")
