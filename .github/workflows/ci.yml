name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  list:
    runs-on: ubuntu-latest
    timeout-minutes: 5
    outputs:
      jobs: ${{ steps.list.outputs.jobs }}
    steps:
      - uses: actions/checkout@v4
      - id: list
        # Naming the shell turns pipefail on.
        shell: bash
        run: |
          jobs=$(bash .ci/run --list | jq --raw-input --null-input --compact-output '[inputs]')
          echo "jobs=$jobs" >> "$GITHUB_OUTPUT"

  check:
    name: ${{ matrix.job }}
    needs: list
    strategy:
      fail-fast: false
      matrix:
        job: ${{ fromJSON(needs.list.outputs.jobs) }}
    runs-on: ubuntu-latest
    # Debian 12, for Redis 7.0, the oldest that is supported, and Valkey 8 from its backports.
    container:
      image: node:20-bookworm
      options: --init
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          # test/release builds the last release from history.
          fetch-depth: 0
      # In a container, the checkout belongs to another user.
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: bash .ci/run "$JOB"
        env:
          JOB: ${{ matrix.job }}

  # One result for branch protection to require. It always runs, since a skipped job counts as passed.
  ci:
    needs: check
    if: always()
    runs-on: ubuntu-latest
    timeout-minutes: 5
    steps:
      - run: test '${{ needs.check.result }}' = success
