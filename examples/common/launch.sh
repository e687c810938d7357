# shellcheck shell=bash disable=SC2034  # the variables are for the scripts that source this one
# What each examples/NAME/run needs to build a program and start it on several ranks.
source "$(dirname "${BASH_SOURCE[0]}")/../../.scripts/common.sh"

# A folder of programs that are built already, as in the tests, takes the place of all set-up.
programs=${ZEROCORE_EXAMPLE_PROGRAMS:-$builds/examples/examples}
max_ranks=64

# The help for the flags that mean the same in every example. It is here so that --help needs no build.
common_flags="\
  --ranks N        how many processes share the work, 1 to $max_ranks (default: 2)
  --stage N        what they shard: 0 nothing, 1 optimizer state, 2 gradients too,
                   3 weights too (default: 3)
  --precision P    the type of weights and gradients: bf16, f16 or f32 (default: bf16)
  --master M       how masters are stored: split, f32, cast_on_gather, split24 or none
                   (default: split for bf16)
  --moments M      how AdamW's moments are stored: f32 or compact (default: f32)
  --gradient-bits N, --weight-bits N
                   quantise what the ranks send each other, to 8 or 4 bits (default: 0, exact)
  --seed N         for the first values, the batches and rounding (default: 0)
  --checkpoint DIR save there as it goes and on Ctrl-C or SIGTERM, and resume from there
  --log FILE       write a line of JSON for each step
  --trace FILE     write a time line of the optimizer's work, to open in Perfetto
  --sample N       how many tokens to generate at the end (default: 300)
  -h, --help       show this"

example_names() {
  local script names=()
  for script in "$root"/examples/*/run; do names+=("$(basename "$(dirname "$script")")"); done
  echo "${names[*]}"
}

# read_flags ARGUMENT...: answers --help with the caller's `usage`, sets `ranks`, and leaves the rest in `flags`.
read_flags() {
  ranks=2
  flags=()
  stoppable=false
  while (($#)); do
    case $1 in
      -h | --help) usage && exit ;;
      --ranks=*) ranks=${1#*=} ;;
      --ranks) ranks=${2-} && shift ;;
      --checkpoint | --checkpoint=*) stoppable=true && flags+=("$1") ;;
      *) flags+=("$1") ;;
    esac
    shift || break
  done
  if [[ ! $ranks =~ ^[1-9][0-9]?$ ]] || ((ranks > max_ranks)); then
    fail "--ranks must be a whole number from 1 to $max_ranks, not '$ranks'"
  fi
}

# last_value FLAG ARGUMENT...: prints the value that the arguments give that flag, if any.
last_value() {
  local flag=$1 value=
  while shift && (($#)); do
    [[ $1 != "$flag" ]] || value=${2-}
    [[ $1 != "$flag="* ]] || value=${1#*=}
  done
  echo "$value"
}

need_example_packages() {
  need "${build_packages[@]}" "${mpi_packages[@]}" libcxxopts-dev libeigen3-dev nlohmann-json3-dev libxxhash-dev libdnnl-dev
}

# prepare NAME [TARGET]: installs what is missing and builds a target of examples/NAME/CMakeLists.txt, by default NAME.
prepare() {
  [[ -z ${ZEROCORE_EXAMPLE_PROGRAMS-} ]] || return 0
  need_example_packages
  compgen -G "$programs/$1/$1*" >/dev/null || echo "Building the example, which takes about a minute" >&2
  # Only the default kernels are built, until a run asks for any other.
  local settings=(-DBUILD_TESTING=OFF -DZEROCORE_BUILD_EXAMPLES=ON -DZEROCORE_QUICK_BUILD=ON)
  if [[ " ${flags[*]-}" =~ \ --(precision|master|moments|optimizer|config) ]]; then
    configure examples "${settings[@]}" -DZEROCORE_RUNTIME_{PRECISIONS,MASTERS,MOMENTS,RULES}=
  elif [[ ! -f $builds/examples/build.ninja ]]; then
    configure examples "${settings[@]}" -DZEROCORE_RUNTIME_{PRECISIONS=bf16,MASTERS=split,MOMENTS=f32,RULES=adamw}
  fi
  quietly build examples "${2:-$1}"
}

# launch NAME: runs that program on `ranks` ranks, with `flags`. Unless it is `stoppable`, this process becomes it.
launch() {
  # A rank can't tell for itself: mpiexec gives it a terminal even when the real output is a pipe.
  if [[ -t 1 && ${TERM:-dumb} != dumb ]]; then export ZEROCORE_TERMINAL=1; fi
  # The program reports a failure in one line, which Open MPI's banner would bury.
  export OMPI_MCA_orte_execute_quiet=1
  # Threads that spin between steps take cores from the model, above all on a busy machine.
  export OMP_WAIT_POLICY=${OMP_WAIT_POLICY:-passive}
  local command=(mpiexec -n "$ranks" "$root/examples/common/rank" "$programs/$1/$1" "${flags[@]}")
  $stoppable || exec "${command[@]}" </dev/null
  run_until_stopped "${command[@]}"
}

# launch_python SCRIPT ARGUMENT...: runs it under torchrun, on as many ranks as --ranks says. It needs .scripts/libtorch.sh.
launch_python() {
  read_flags "${@:2}"
  with_package
  export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((cores > ranks ? cores / ranks : 1))} GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-lo}
  # Without the second, the package's sources would hide the package from the script that lies beside them.
  export PYTHONPATH=$root/examples/common${PYTHONPATH:+:$PYTHONPATH} PYTHONSAFEPATH=1
  exec "$python" -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node "$ranks" -- "$1" "${flags[@]}"
}

# run_until_stopped COMMAND...: mpiexec answers a signal by killing the ranks within a second, too soon for a save. So it
# runs in a process group of its own, and the request to stop is the end of its input, which also comes if this script
# is killed. A second signal is passed on.
run_until_stopped() {
  local pipe lifeline job signal=0 status=0
  pipe=$(mktemp -u)
  mkfifo "$pipe"
  set -m
  ZEROCORE_STOP_AT_END_OF_INPUT=1 "$@" <"$pipe" &
  job=$!
  set +m
  exec {lifeline}>"$pipe"
  rm "$pipe"

  # shellcheck disable=SC2317  # the traps call it
  stop() {
    if ((signal == 0)); then exec {lifeline}>&-; else kill -TERM "$job" 2>/dev/null || true; fi
    signal=$1
  }
  trap 'stop 1' HUP
  trap 'stop 2' INT
  trap 'stop 15' TERM
  while true; do
    wait "$job" && status=0 || status=$?
    kill -0 "$job" 2>/dev/null || break # a signal ends the wait, too
  done
  return $((status == 0 && signal != 0 ? 128 + signal : status))
}
