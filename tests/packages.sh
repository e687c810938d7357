# shellcheck shell=bash disable=SC2154  # sourced after .scripts/common.sh

# Installs what any build of the tests needs.
need_test_packages() {
  need "${build_packages[@]}" "${mpi_packages[@]}" doctest-dev nlohmann-json3-dev libxxhash-dev libcxxopts-dev \
    libeigen3-dev libdnnl-dev libbenchmark-dev python3
}
