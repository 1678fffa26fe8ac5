name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    # Debian 12, for Redis 7.0, the oldest that is supported, and Valkey 8 from its backports.
    container:
      image: node:20-bookworm
      options: --init
    timeout-minutes: 75
    steps:
      - uses: actions/checkout@v4
        with:
          # test/release builds the last release from history.
          fetch-depth: 0
      # In a container, the checkout belongs to another user.
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: bash .ci/run
