# shellcheck shell=bash disable=SC2034,SC2154  # the variables of common.sh, which is sourced first
# What the stages that run clang-tidy share.

# write_one_unit UNIT FIRST FILE...: writes a unit that holds all these files. clang-tidy spends most of its time on the
# headers, so that is many times faster than a unit for each. FIRST stays global, and each other file gets a namespace.
write_one_unit() {
  local unit=$1 file number=0
  shift
  {
    grep -h '^#include' "$@" | awk '!seen[$0]++'
    sed -nE 's/^namespace (\w+) \{$/namespace \1 {}/p' "$@"
    echo "#include \"$root/$1\""
    for file in "${@:2}"; do
      echo "namespace file_$((++number)) {"
      sed -nE 's/^namespace (\w+) \{$/namespace \1 { using namespace ::\1; }/p' "$file"
      printf '#include "%s"\n}\n' "$root/$file"
    done
  } >"$unit"
}

# as_one_unit UNIT FIRST FILE...: the same, and sets unit_flags for clang-tidy.
as_one_unit() {
  write_one_unit "$@"
  shift
  mapfile -t unit_flags < <(dirname "$@" | sort -u | sed "s|^|-iquote$root/|")
  read -ra mpi_flags <<<"$(mpicxx --showme:compile | sed 's/-I/-isystem/g')"
  unit_flags+=(-std=c++20 -fopenmp -I"$root"{/tests/cuda/stand_in,,/include,/kernels,/examples,/tests} "${mpi_flags[@]}")
  unit_flags+=(-DZEROCORE_SOURCE_DIR='""' -Wall -Wextra -Wpedantic -Wconversion -Werror)
  unit_flags+=(-Wno-return-type) # a main() in a namespace would need a return
}

# Unlike version 14, this one does not search the system's headers, which are most of each unit.
tidy_packages=(clang-tidy-22 clang libomp-dev)
tidy() {
  local openmp
  openmp=$(clang -print-resource-dir)/include # Debian installs one omp.h at a time, and this is the compiler's
  # The two warnings are about doctest's __COUNTER__, and libstdc++'s own stable_sort.
  clang-tidy-22 --quiet --config-file="$root/.clang-tidy" --extra-arg={-idirafter"$openmp",-Wno-c2y-extensions,-Wno-deprecated-declarations} "$@"
}
