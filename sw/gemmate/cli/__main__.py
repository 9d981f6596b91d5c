"""``python -m gemmate.cli``."""

from .main import main

main()
