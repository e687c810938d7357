# shellcheck shell=bash disable=SC2034  # the variables are for the scripts that source this one
# Set-up shared by all that builds with nvcc. Source it after common.sh.

# require_gpu: sets `gpus` to their number, or ends the script.
require_gpu() {
  gpus=$(nvidia-smi --list-gpus 2>/dev/null | grep -c '^GPU') ||
    fail "this needs an NVIDIA GPU, and nvidia-smi finds none. Plain tests/run tests the GPU code on a stand-in"
}

# with_cuda: puts nvcc on PATH. Where there is none, it is installed from conda-forge, with cuBLAS and NCCL.
with_cuda() {
  ! command -v nvcc >/dev/null || return 0
  local toolkit=$builds/cuda-toolkit packages=(cuda-version=13.0 cuda-nvcc-impl cuda-cudart-dev cuda-nvtx-dev libcublas-dev nccl)
  if [[ $(cat "$toolkit/packages" 2>/dev/null) != "${packages[*]}" ]]; then
    command -v micromamba >/dev/null || fail "install the CUDA Toolkit and NCCL, or else micromamba, then run this again"
    echo "Installing the CUDA Toolkit and NCCL" >&2
    quietly micromamba create --yes --prefix "$toolkit" --override-channels --channel conda-forge "${packages[@]}"
    echo "${packages[*]}" >"$toolkit/packages"
  fi
  PATH=$PATH:$toolkit/bin
  export CUDAToolkit_ROOT=$toolkit
}

# need_for_gpu PACKAGE...: like `need`, but installs nothing if ZEROCORE_DEPENDENCIES names a folder that
# .scripts/gpu-dependencies has filled.
need_for_gpu() {
  if [[ -z ${ZEROCORE_DEPENDENCIES-} ]]; then
    need "${build_packages[@]}" "$@"
    return
  fi
  local prefix
  prefix=$(realpath -e "$ZEROCORE_DEPENDENCIES/usr") || fail "fill '$ZEROCORE_DEPENDENCIES' with .scripts/gpu-dependencies"
  PATH=$PATH:$prefix/bin
  export CMAKE_PREFIX_PATH=$prefix${CMAKE_PREFIX_PATH:+:$CMAKE_PREFIX_PATH}
}

# configure_for_gpu NAME ARCHITECTURES [CMAKE ARGUMENT...]
configure_for_gpu() {
  with_cuda
  configure "$1" -DZEROCORE_GPU=ON -DZEROCORE_BUILD_EXAMPLES=OFF -DCMAKE_CUDA_ARCHITECTURES="$2" \
    -DCMAKE_CUDA_FLAGS_RELEASE=-O2 "${@:3}"
}
