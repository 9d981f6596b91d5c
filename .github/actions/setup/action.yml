name: Set up Gemmate
description: Install the project in .venv, and Verilator and Yosys in its cache

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: "3.11"
        cache: pip
        cache-dependency-path: |
          pyproject.toml
          constraints.txt
    # The tests add Icarus and actionlint, and each job has a cache of its own to keep them.
    - uses: actions/cache@v5
      with:
        path: ~/.cache/gemmate/tools
        key: >-
          tools-${{ runner.os }}-${{ runner.arch }}-${{ github.job }}-${{
          hashFiles('sw/gemmate/tools/programs.py', 'tb/test_four_state.py', 'tb/test_workflow.py') }}
    - shell: bash
      run: |
        make setup
        .venv/bin/gemmate setup --synth
