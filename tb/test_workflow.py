"""The GitHub Actions workflow, as far as actionlint can check it without running it."""

import shutil
import subprocess

import pytest

from gemmate.tools.install import install
from gemmate.tools.programs import Tool
from tb import ROOT

ACTIONLINT = Tool("actionlint", "1.7", "1.7.12", "make test")


@pytest.fixture
def project(tmp_path):
    """A copy that actionlint takes for a repository, so that it checks the local action too."""
    shutil.copytree(ROOT / ".github", tmp_path / ".github")
    (tmp_path / ".git").mkdir()
    return tmp_path


def lint(project):
    command = [install(ACTIONLINT).executable, "-no-color"]
    return subprocess.run(command, cwd=project, capture_output=True, text=True, check=False)


def test_the_workflow_passes(project):
    result = lint(project)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        ("retention-days:", "retention_days:", 'input "retention_days" is not defined'),
        ("github.event_name", "github.event_nam", 'property "event_nam" is not defined'),
    ],
)
def test_a_broken_workflow_fails(project, good, bad, message):
    path = project / ".github" / "workflows" / "regression.yml"
    path.write_text(path.read_text().replace(good, bad))
    result = lint(project)
    assert result.returncode == 1 and message in result.stdout
