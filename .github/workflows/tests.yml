# One job for each chosen file in .github/configs, which holds all that differs between platforms. See docs/ci.md.
name: tests

on:
  push:
    branches: [main]
    paths: &paths ["**", "!docs/**", "!bench/**", "!tools/**", "!**.md", "!LICENSE"]
  pull_request:
    paths: *paths
  schedule:
    - cron: "17 19 * * *"
  workflow_dispatch:
    inputs:
      configs:
        description: Names from .github/configs, with spaces between. By default, the variable CI_CONFIGS

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  plan:
    runs-on: ubuntu-24.04
    outputs:
      jobs: ${{ steps.plan.outputs.jobs }}
    steps:
      - uses: actions/checkout@v5
      - id: plan
        run: scripts/ci/plan "$CONFIGS" >>"$GITHUB_OUTPUT"
        env:
          CONFIGS: ${{ inputs.configs || vars.CI_CONFIGS }}

  test:
    needs: plan
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.jobs) }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: scripts/ci/in-container "$CONFIG"
        env:
          CONFIG: ${{ matrix.name }}
          HF_ENDPOINT: ${{ vars.HF_ENDPOINT }}
      - if: ${{ !cancelled() }}
        continue-on-error: true
        run: cat build/reports/*/summary.md >>"$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        continue-on-error: true
        uses: actions/upload-artifact@v4
        with:
          name: reports-${{ matrix.name }}
          path: build/reports
          overwrite: true

  packages:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: make test-dist test-wheel

  coverage:
    needs: test
    if: ${{ !cancelled() }}
    runs-on: ubuntu-24.04
    continue-on-error: true  # it rests on uploads, and a failed upload says nothing of the code
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v5
        with:
          pattern: reports-*
          merge-multiple: true
          path: build/reports
      - run: make coverage && cat build/reports/merged/summary.md >>"$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        with:
          name: coverage
          path: build/reports/merged
          overwrite: true
