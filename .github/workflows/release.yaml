name: Release

on:
  push:
    tags: ["v[0-9]*"]

permissions:
  contents: read

env:
  DEBIAN_MIRROR: ${{ vars.DEBIAN_MIRROR }}

jobs:
  tests:
    uses: ./.github/workflows/tests.yaml

  build:
    strategy:
      matrix:
        include:
        - {arch: amd64, runner: ubuntu-24.04}
        - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
    - uses: actions/checkout@v5
      with:
        persist-credentials: false
    - name: Check that the tag is Cargo's version
      run: grep --fixed-strings --line-regexp "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
    - uses: ./.github/actions/setup
    # Ubuntu lets only root create the namespaces that Buildah runs in.
    - run: sudo -E env "PATH=$PATH" make dist
    - if: matrix.arch == 'amd64'
      run: sudo -E env "PATH=$PATH" make test-dist
    - uses: actions/upload-artifact@v5
      with:
        name: dist-${{ matrix.arch }}
        path: dist

  merge:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    env:
      RELEASE_URL: ${{ github.server_url }}/${{ github.repository }}/releases/download/${{ github.ref_name }}
    steps:
    - uses: actions/checkout@v5
      with:
        persist-credentials: false
    - uses: ./.github/actions/setup
    # One after the other, because both hold the chart.
    - uses: actions/download-artifact@v6
      with: {name: dist-arm64, path: dist}
    - uses: actions/download-artifact@v6
      with: {name: dist-amd64, path: dist}
    - run: sudo -E env "PATH=$PATH" deploy/release/merge dist
    - uses: actions/upload-artifact@v5
      with:
        name: release
        path: dist

  # The only job that may write. It runs none of the repository's code.
  publish:
    needs: [tests, merge]
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write
    env:
      GH_REPO: ${{ github.repository }}
      GH_TOKEN: ${{ github.token }}
    steps:
    - uses: actions/download-artifact@v6
      with: {name: release, path: dist}
    - run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes dist/*
