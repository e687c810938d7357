# shellcheck shell=bash disable=SC2034  # the variables are for the scripts that source this one
# Set-up shared by all that builds with nvcc. Source it after common.sh.

oldest_pytorch=2.11.0
# What the builds for a GPU need besides g++, CMake, MPI, the CUDA Toolkit and NCCL.
gpu_packages=(doctest-dev libbenchmark-dev libcxxopts-dev nlohmann-json3-dev libxxhash-dev)
# DeepSpeed, and what it needs that PyTorch does not.
deepspeed_packages=(deepspeed==0.20.3 annotated-types einops hjson msgpack ninja packaging psutil py-cpuinfo tqdm
  pydantic==2.12.5 pydantic-core==2.41.5 typing-inspection)

# find_gpus: sets `gpus` to their number, and fails if there is none.
find_gpus() { gpus=$(nvidia-smi --list-gpus 2>/dev/null | grep -c '^GPU'); }

require_gpu() {
  find_gpus || fail "this needs an NVIDIA GPU, and nvidia-smi finds none. Plain tests/run tests the GPU code on a stand-in"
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

# with_nvdisasm: the same for the disassembler, which a partial Toolkit lacks.
with_nvdisasm() {
  PATH=$PATH:$builds/nvdisasm/bin
  command -v nvdisasm >/dev/null ||
    quietly micromamba create --yes --prefix "$builds/nvdisasm" --override-channels --channel conda-forge cuda-nvdisasm=13.0
}

# need_for_gpu: installs what the builds for a GPU need, unless ZEROCORE_DEPENDENCIES names a folder that
# .scripts/gpu-dependencies has filled.
need_for_gpu() {
  mpi_settings=()
  if [[ -z ${ZEROCORE_DEPENDENCIES-} ]]; then
    need "${build_packages[@]}" "${mpi_packages[@]}" "${gpu_packages[@]}" python3
    return
  fi
  local prefix
  prefix=$(realpath -e "$ZEROCORE_DEPENDENCIES/usr") || fail "fill '$ZEROCORE_DEPENDENCIES' with .scripts/gpu-dependencies"
  PATH=$PATH:$prefix/bin
  export CMAKE_PREFIX_PATH=$prefix${CMAKE_PREFIX_PATH:+:$CMAKE_PREFIX_PATH}
  # Debian's CMake files take /usr/include for granted, and so name no folder for these headers.
  export CPLUS_INCLUDE_PATH=$prefix/include${CPLUS_INCLUDE_PATH:+:$CPLUS_INCLUDE_PATH}
  with_moved_mpi "$(realpath "$ZEROCORE_DEPENDENCIES")/mpi/usr"
}

# with_moved_mpi PREFIX: uses Debian's Open MPI as it was unpacked there, whatever MPI the machine has.
with_moved_mpi() {
  local libraries
  libraries=$1/lib/$(g++ -print-multiarch)
  [[ -x $1/bin/orterun ]] || fail "'$1' has no Open MPI: fill its folder again with .scripts/gpu-dependencies"
  PATH=$1/bin:$PATH
  export LD_LIBRARY_PATH=$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
  export OPAL_PREFIX=$1 OPAL_LIBDIR=$libraries/openmpi/lib OPAL_PKGLIBDIR=$libraries/openmpi/lib/openmpi3
  export OPAL_PKGDATADIR=$1/share/openmpi OPAL_SYSCONFDIR=$1/etc
  export PMIX_INSTALL_PREFIX=$libraries/pmix2 PMIX_MCA_mca_base_component_path=$libraries/pmix2/lib/pmix
  # Its parts for networks and batch systems lack their libraries, and one machine needs none of them.
  export OMPI_MCA_mca_base_component_show_load_errors=0 OMPI_MCA_plm=isolated OMPI_MCA_osc=pt2pt
  mpi_settings=(-DMPI_SKIP_COMPILER_WRAPPER=ON -DCMAKE_DISABLE_FIND_PACKAGE_PkgConfig=ON
    -DMPI_CXX_HEADER_DIR="$libraries/openmpi/include" -DMPI_CXX_LIB_NAMES=mpi
    -DMPI_mpi_LIBRARY="$libraries/libmpi.so.40" -DMPI_CXX_COMPILE_DEFINITIONS=OMPI_SKIP_MPICXX
    -DMPIEXEC_EXECUTABLE="$1/bin/mpiexec")
}

# configure_for_gpu NAME ARCHITECTURES [CMAKE ARGUMENT...]: after need_for_gpu. If python3 has PyTorch's NCCL, that is the
# one to link: a process can load only one, and PyTorch may need its own version.
configure_for_gpu() {
  local nccl
  with_cuda
  nccl=$(python3 -c 'import nvidia.nccl; print(*nvidia.nccl.__path__)' 2>/dev/null) || true
  configure "$1" -DZEROCORE_GPU=ON -DZEROCORE_BUILD_EXAMPLES=ON -DZEROCORE_BUILD_BENCHMARKS=ON \
    -DCMAKE_CUDA_ARCHITECTURES="$2" -DCMAKE_CUDA_FLAGS_RELEASE=-O2 -DCMAKE_PREFIX_PATH="$nccl" "${mpi_settings[@]}" "${@:3}"
}

# build_for_gpu TARGET...: in $builds/gpu, for this machine's GPUs or else those that CUDAARCHS names.
build_for_gpu() {
  need_for_gpu
  configure_for_gpu gpu "${CUDAARCHS:-native}"
  build gpu "$@"
}

has_cuda_pytorch() { python3 -c 'import torch; assert torch.version.cuda' 2>/dev/null; }

with_oldest_pytorch() { python_with pytorch "torch==$oldest_pytorch" numpy "setuptools>=70.1"; }

# with_cuda_pytorch: sets python to one whose PyTorch is built for CUDA. That is python3, unless it has none.
with_cuda_pytorch() {
  python=python3
  has_cuda_pytorch && return
  [[ -z ${ZEROCORE_DEPENDENCIES-} ]] || fail "this needs a python3 that has PyTorch $oldest_pytorch or later, for CUDA"
  echo "python3 has no PyTorch for CUDA, so $oldest_pytorch is taken from PyPI" >&2
  with_oldest_pytorch
}

# also_with MODULE PIP-ARGUMENT...: if python3 lacks the module, installs packages beside it, and changes none of its own.
also_with() {
  local site source=()
  site=$builds/site-$1-$(python3 -c 'import sys; print(sys.implementation.cache_tag)')
  export PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}$site
  ! python3 -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))' "$1" || return 0
  [[ -z ${ZEROCORE_DEPENDENCIES-} ]] || source=(--no-index --find-links "$ZEROCORE_DEPENDENCIES/wheels")
  echo "Installing $1" >&2
  quietly python3 -m pip install --target "$site" "${source[@]}" "${@:2}"
}

# configure_with_pytorch NAME ARCHITECTURES [CMAKE ARGUMENT...]: after with_cuda_pytorch.
configure_with_pytorch() {
  configure_for_gpu "$1" "$2" -DZEROCORE_TORCH=ON -DPython3_EXECUTABLE="$(command -v python3)" \
    -DZEROCORE_PYTORCH="$(python3 -c 'import importlib.util as u; print(*u.find_spec("torch").submodule_search_locations)')" "${@:3}"
}

# build_with_pytorch TARGET...: as build_for_gpu, in $builds/gpu-torch.
build_with_pytorch() {
  need_for_gpu
  configure_with_pytorch gpu-torch "${CUDAARCHS:-native}"
  build gpu-torch "$@"
}
