// When, and on which thread, MPI may be called.
#pragma once

// MPI's C++ bindings were removed from the standard, and would need one more library.
#ifndef OMPI_SKIP_MPICXX
#define OMPI_SKIP_MPICXX 1
#endif
#ifndef MPICH_SKIP_MPICXX
#define MPICH_SKIP_MPICXX 1
#endif
#include <mpi.h>

#include <array>
#include <mutex>

#include <zerocore/errors.hpp>

namespace zerocore::detail {

inline bool mpi_running() {
  int initialized = 0;
  int finalized = 0;
  MPI_Initialized(&initialized);
  MPI_Finalized(&finalized);
  return initialized != 0 && finalized == 0;
}

inline int mpi_thread_level() {
  int level = MPI_THREAD_SINGLE;
  MPI_Query_thread(&level);
  return level;
}

inline bool thread_may_call_mpi() {
  int is_main = 0;
  MPI_Is_thread_main(&is_main);
  return is_main != 0 || mpi_thread_level() >= MPI_THREAD_SERIALIZED;
}

/// Held for each of the library's calls to MPI, none of which waits for another rank. So optimizers on several threads
/// need only MPI_THREAD_SERIALIZED.
inline std::mutex& mpi_mutex() {
  static auto* const mutex = new std::mutex;  // an optimizer may be destroyed after the statics
  return *mutex;
}

/// Throws a `WrongThread` on a thread that may not call MPI.
template <class WrongThread>
[[nodiscard]] std::unique_lock<std::mutex> enter_mpi() {
  if (!mpi_running()) throw UsageError("MpiComm can only be used between MPI_Init and MPI_Finalize");
  if (!thread_may_call_mpi()) {
    throw WrongThread(
        "MpiComm was used on a thread other than the one that started MPI, which MPI's thread level does not allow: "
        "start it with MPI_Init_thread and MPI_THREAD_MULTIPLE");
  }
  return std::unique_lock(mpi_mutex());
}

template <class... Doing>
void check_mpi(int status, const Doing&... doing) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> reason{};
  int length = 0;
  MPI_Error_string(status, reason.data(), &length);
  fail<CommError>("MPI failed ", doing..., ": ", reason.data());
}

}  // namespace zerocore::detail
