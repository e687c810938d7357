# shellcheck shell=bash disable=SC2034,SC2154  # sourced after .scripts/common.sh

# Installs what any build of the tests needs.
need_test_packages() {
  need "${build_packages[@]}" "${mpi_packages[@]}" doctest-dev nlohmann-json3-dev libxxhash-dev libcxxopts-dev \
    libeigen3-dev libdnnl-dev libbenchmark-dev python3 ccache mold
}

# The main build of the tests. Other builds with the same settings take its objects from ccache.
test_settings=(-DZEROCORE_QUICK_BUILD=ON -DZEROCORE_WERROR="${ZEROCORE_WERROR:-OFF}")
