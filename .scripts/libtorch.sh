# shellcheck shell=bash disable=SC2154  # the variables of common.sh, which is sourced first
# Set-up shared by what needs LibTorch: its CI stage, examples/run gpt2 and bench/run --peers.

# with_libtorch: installs PyTorch's CPU build from conda-forge, which brings LibTorch and a Python that shares it.
# Sets libtorch to the folder that holds them.
with_libtorch() {
  local packages=(python=3.13 pytorch-cpu=2.14.1 pip)
  libtorch=$builds/libtorch
  if [[ $(cat "$libtorch/packages" 2>/dev/null) != "${packages[*]}" ]]; then
    command -v micromamba >/dev/null || fail "LibTorch is installed with micromamba: install that, then run this again"
    echo "Installing LibTorch" >&2
    quietly micromamba create --yes --prefix "$libtorch" --override-channels --channel conda-forge "${packages[@]}"
    echo "${packages[*]}" >"$libtorch/packages"
  fi
}

# configure_with_libtorch NAME [CMAKE ARGUMENT...]
configure_with_libtorch() {
  with_libtorch
  # It was built against the C++ runtime in its own folder, which may be newer than the system's.
  configure "$1" -DZEROCORE_TORCH=ON -DCMAKE_PREFIX_PATH="$libtorch" \
    -DCMAKE_EXE_LINKER_FLAGS="-L'$libtorch/lib' -Wl,-rpath,'$libtorch/lib' " "${@:2}"
}

# with_pytorch_and NAME PACKAGE...: sets python to that Python, with these packages from PyPI.
with_pytorch_and() {
  with_libtorch
  python=$libtorch/bin/python
  if [[ $(cat "$libtorch/packages-$1" 2>/dev/null) != "${*:2}" ]]; then
    echo "Installing ${*:2}" >&2
    quietly "$python" -m pip install "${@:2}"
    echo "${*:2}" >"$libtorch/packages-$1"
  fi
}

transformers_packages=(transformers==5.27.1 matplotlib)

quiet_transformers() {
  export TRANSFORMERS_VERBOSITY=${TRANSFORMERS_VERBOSITY:-error} HF_HUB_VERBOSITY=${HF_HUB_VERBOSITY:-error}
  export HF_HUB_DISABLE_PROGRESS_BARS=1
}

# with_transformers: the same, with what reads and writes Hugging Face's models.
with_transformers() {
  with_pytorch_and transformers "${transformers_packages[@]}" peft==0.22.0 accelerate==1.16.0 xxhash
  quiet_transformers
}

# install_package NAME [CMAKE ARGUMENT...]: builds examples/python for `python` in $builds/NAME, installs it into
# $builds/NAME-site, and puts that on PYTHONPATH. With the settings of another build, it takes that one's objects from ccache.
install_package() {
  local site=$builds/$1-site tools=()
  if command -v ccache >/dev/null; then tools+=(-DCMAKE_CXX_COMPILER_LAUNCHER=ccache); fi
  mkdir -p "$builds/$1"
  rm -rf "$site" "${builds:?}/$1/lib"
  printf '[build]\nbuild_base=%s\nbuild_temp=%s\nbuild_lib=%s\n[egg_info]\negg_base=%s\n' "$builds/$1"{,,/lib,} >"$builds/$1/setup.cfg"
  quietly env CMAKE_GENERATOR=Ninja DIST_EXTRA_CONFIG="$builds/$1/setup.cfg" \
    CMAKE_ARGS="$(printf '%q ' -DZEROCORE_RUNTIME_LOSSY_RULES=adamw "${tools[@]}" "${@:2}")" \
    "$python" -m pip install --no-build-isolation --no-deps --target "$site" "$root/examples/python"
  export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH} PATH=$site/bin:$PATH
}

# with_package: sets python to one that has the package, transformers and PEFT. The tests name theirs in ZEROCORE_PYTHON.
with_package() {
  quiet_transformers
  python=${ZEROCORE_PYTHON-}
  [[ -z $python ]] || return 0
  with_transformers
  need "${build_packages[@]}" nlohmann-json3-dev libxxhash-dev
  [[ -d $builds/package-site ]] || echo "Building the Python package, which takes a few minutes" >&2
  install_package package
}

# with_other_systems: the same as with_transformers, with those that the tests compare with. It needs .scripts/cuda.sh.
with_other_systems() {
  with_transformers
  with_pytorch_and other-systems "${deepspeed_packages[0]}" trl==1.21.0
}
