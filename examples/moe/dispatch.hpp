// Sends tokens to the ranks that hold their experts, and the results back. This traffic is the model's own.
#pragma once

#include <mpi.h>

#include <Eigen/Core>
#include <vector>

#include "common/job.hpp"

namespace moe {

/// A row for each token.
using Matrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

/// Consecutive ranks that together hold one copy of every expert.
class ExpertGroup {
 public:
  explicit ExpertGroup(const example::Job& job) : job_(job), size_(job.ranks % 2 == 0 ? 2 : 1) {
    MPI_Comm_split(MPI_COMM_WORLD, job.rank / size_, job.rank, &comm_);
  }
  ExpertGroup(const ExpertGroup&) = delete;
  ExpertGroup& operator=(const ExpertGroup&) = delete;
  ~ExpertGroup() { MPI_Comm_free(&comm_); }

  [[nodiscard]] int size() const { return size_; }

  /// In all groups.
  [[nodiscard]] std::vector<int> owners(int expert) const {
    std::vector<int> ranks;
    for (int rank = expert % size_; rank < job_.ranks; rank += size_) ranks.push_back(rank);
    return ranks;
  }

  /// Gives the expert's owner the rows of the whole group, and the others none.
  [[nodiscard]] Matrix send(int expert, const Matrix& rows) const {
    const Shares shares = count(expert, rows.size());
    Matrix all(shares.total / rows.cols(), rows.cols());
    MPI_Gatherv(rows.data(), static_cast<int>(rows.size()), MPI_FLOAT, all.data(), shares.counts.data(),
                shares.offsets.data(), MPI_FLOAT, expert % size_, comm_);
    return all;
  }

  /// The reverse, for a rank that sent this many rows.
  [[nodiscard]] Matrix send_back(int expert, const Matrix& all, Eigen::Index own_rows) const {
    Matrix rows(own_rows, all.cols());
    const Shares shares = count(expert, rows.size());
    MPI_Scatterv(all.data(), shares.counts.data(), shares.offsets.data(), MPI_FLOAT, rows.data(),
                 static_cast<int>(rows.size()), MPI_FLOAT, expert % size_, comm_);
    return rows;
  }

 private:
  struct Shares {
    std::vector<int> counts, offsets;
    int total = 0;
  };

  /// All are zero but on the owner.
  [[nodiscard]] Shares count(int expert, Eigen::Index elements) const {
    Shares shares{std::vector<int>(static_cast<std::size_t>(size_)), {}};
    const int own = static_cast<int>(elements);
    MPI_Gather(&own, 1, MPI_INT, shares.counts.data(), 1, MPI_INT, expert % size_, comm_);
    for (const int each : shares.counts) {
      shares.offsets.push_back(shares.total);
      shares.total += each;
    }
    return shares;
  }

  example::Job job_;
  int size_;
  MPI_Comm comm_ = MPI_COMM_NULL;
};

}  // namespace moe
