name: kind

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: kind-${{ github.ref }}
  cancel-in-progress: true

env:
  DEBIAN_MIRROR: ${{ vars.DEBIAN_MIRROR }}
  CARGO_INCREMENTAL: "0"

jobs:
  kind:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
    - uses: actions/checkout@v5
      with:
        persist-credentials: false
    - uses: ./.github/actions/setup
    - run: sudo -E env "PATH=$PATH" make e2e-kind
    - name: Pack the cluster's logs
      if: failure()
      run: sudo tar --create --gzip --ignore-failed-read --file logs.tar.gz .cache/last-failure
    - uses: actions/upload-artifact@v5
      if: failure()
      with:
        name: logs
        path: logs.tar.gz
