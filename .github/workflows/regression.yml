name: Regression

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  benches:
    name: cocotb benches
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - run: .venv/bin/python -m pytest tb -n auto --junitxml=build/junit.xml
      - name: Keep the JUnit results of pytest and of cocotb
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: benches-junit
          path: |
            build/junit.xml
            build/tb/**/results.xml
      - name: Keep the waveforms, logs and configs of a failure
        if: ${{ failure() }}
        uses: actions/upload-artifact@v7
        with:
          name: benches-failures
          path: |
            build/tb/
            build/regress/
          retention-days: 14

  random:
    name: Random programs on random configs
    if: ${{ github.event_name == 'schedule' || github.event_name == 'workflow_dispatch' }}
    runs-on: ubuntu-24.04
    timeout-minutes: 300
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - run: make regress
      - name: Keep the JUnit results
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: random-junit
          path: build/regress/junit.xml
      - name: Keep the waveforms of a failure
        if: ${{ failure() }}
        uses: actions/upload-artifact@v7
        with:
          name: random-failures
          path: build/regress/
          retention-days: 14
