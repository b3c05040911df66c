name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: true

env:
  DEBIAN_MIRROR: ${{ vars.DEBIAN_MIRROR }}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v5
      with:
        persist-credentials: false
    - uses: ./.github/actions/setup
    - run: sudo -E env "PATH=$PATH" .ci/run
    - run: sudo -E env "PATH=$PATH" CARGO_INCREMENTAL=0 make test-slow
    - name: Pack the cluster's logs
      if: failure()
      run: sudo tar --create --gzip --ignore-failed-read --file logs.tar.gz .cache/last-failure
    - uses: actions/upload-artifact@v5
      if: failure()
      with:
        name: logs
        path: logs.tar.gz
