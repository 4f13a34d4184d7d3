# Runs the tests and the benchmarks on the real KVM of GitHub's runners.
name: KVM

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  run:
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: Tests
            command: .ci/run
          - name: Benchmarks
            command: make bench BENCH_FLAGS=--hardware
    # The tests install Debian 12's packages, and need /dev/kvm, namespaces and a large /dev/shm.
    container:
      image: rust:1.95-bookworm
      options: --privileged --init --shm-size 8g
    steps:
      - uses: actions/checkout@v4
      - name: Prepare the container
        run: |
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
          rustup component add clippy rustfmt
      - name: Make sure that nothing will be emulated for lack of KVM
        run: test -w /dev/kvm && grep -qwE 'vmx|svm' /proc/cpuinfo
      - uses: actions/cache@v4
        with:
          path: ~/.cache/ringlet
          key: kernels-${{ matrix.name }}-${{ hashFiles('kernel-patches/guest/*', 'kernel-patches/host/*') }}
      - run: ${{ matrix.command }}
      - name: Describe the host
        if: always()
        run: cargo run --locked --bin ringlet -- doctor --self-test
      - uses: actions/upload-artifact@v4
        if: matrix.name == 'Benchmarks'
        with:
          name: benchmarks
          path: target/benchmarks
