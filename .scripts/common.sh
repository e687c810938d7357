# shellcheck shell=bash
# Set-up shared by tests/run, examples/run, bench/run and .ci/run.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
builds=${ZEROCORE_BUILD_DIR:-$root/.build}
cores=$(getconf _NPROCESSORS_ONLN)

fail() {
  echo "error: $*" >&2
  exit 1
}

# need PACKAGE...: installs those of these Debian packages that are missing. Elsewhere it only lists them.
need() {
  if ! command -v apt-get >/dev/null; then
    echo "note: this needs your system's equivalents of these Debian packages: $*" >&2
    return
  fi
  local package missing=() sudo=()
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null) == installed* ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)); then
    command -v sudo >/dev/null || fail "install these packages as root, then run this again: ${missing[*]}"
    sudo=(sudo)
  fi
  echo "Installing ${missing[*]}" >&2
  local in_turn=(flock "$root/.scripts" "${sudo[@]}") # another script may be installing too
  quietly "${in_turn[@]}" apt-get update
  quietly "${in_turn[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends "${missing[@]}"
}

# quietly COMMAND...: shows the command's output only if it fails.
quietly() {
  local output
  output=$("$@" 2>&1) || {
    echo "$output" >&2
    fail "this command failed: $*"
  }
}

# configure NAME [CMAKE ARGUMENT...]: prepares the build folder $builds/NAME, at plain -O2 unless told otherwise. Only
# AdamW gets kernels for the storages that round, which saves a minute of compiling.
configure() {
  local tools=()
  if command -v ccache >/dev/null; then tools+=(-DCMAKE_CXX_COMPILER_LAUNCHER=ccache); fi
  if command -v mold >/dev/null; then tools+=(-DCMAKE_EXE_LINKER_FLAGS=-fuse-ld=mold); fi
  quietly cmake -S "$root" -B "$builds/$1" -G Ninja -DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_FLAGS_RELEASE=-O2 \
    -DZEROCORE_RUNTIME_LOSSY_RULES=adamw "${tools[@]}" "${@:2}"
}

# build NAME [TARGET...]
build() {
  local targets=("${@:2}")
  cmake --build "$builds/$1" --parallel "$cores" --target "${targets[@]:-all}" >&2
}

# python_with NAME PACKAGE...: puts a virtual environment that holds these PyPI packages first on PATH.
python_with() {
  local environment=$builds/venv-$1
  if [[ $(cat "$environment/packages" 2>/dev/null) != "${*:2}" ]]; then
    need python3 python3-venv
    quietly python3 -m venv "$environment"
    quietly "$environment/bin/pip" install "${@:2}"
    echo "${*:2}" >"$environment/packages"
  fi
  PATH=$environment/bin:$PATH
}

# shellcheck disable=SC2034  # used by the scripts that source this one
{
  build_packages=(g++ cmake ninja-build)
  mpi_packages=(libopenmpi-dev openmpi-bin)
  # Enough of zerocore::runtime for the tests, with ZEROCORE_EVERY_COMPOSITION off.
  few_kernels=("-DZEROCORE_RUNTIME_RULES=adamw;sgd")
}

# The build folders share their objects. Paths are made relative, so that a generated file is the same in each.
export CCACHE_DIR=$builds/ccache CCACHE_BASEDIR=$builds CCACHE_NOHASHDIR=1 CCACHE_DEPEND=1
export CCACHE_SLOPPINESS=include_file_ctime,include_file_mtime

# Open MPI's settings for ranks that all run on this machine, possibly as root and on too few cores.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export OMPI_MCA_rmaps_base_oversubscribe=1 OMPI_MCA_hwloc_base_binding_policy=none
export PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe PRTE_MCA_hwloc_default_binding_policy=none
export OMPI_MCA_pml=ob1 OMPI_MCA_btl=${OMPI_MCA_btl:-self,vader} OMPI_MCA_oob_tcp_if_include=lo
