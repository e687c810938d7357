#include "common/report.hpp"

#include <array>
#include <iomanip>
#include <iostream>
#include <sstream>

#include "common/text.hpp"

namespace example {

void print_fact(const std::string& label, const std::string& fact) {
  std::cout << std::left << std::setw(10) << label << printable(fact) << std::endl;
}

void print_sharding(const Job& job, const Flags& flags, std::int64_t bytes_per_rank, std::int64_t bytes_unsharded) {
  constexpr std::array sharded{"nothing", "optimizer state", "optimizer state and gradients",
                               "optimizer state, gradients and weights"};
  print_fact("Ranks", std::to_string(job.ranks) + ", at stage " + std::to_string(flags.stage) + ": sharding " +
                          sharded.at(static_cast<std::size_t>(flags.stage)));
  print_fact("Memory", as_size(bytes_per_rank) + " per rank, against " + as_size(bytes_unsharded) + " unsharded");
}

void print_sample(const std::string& bytes) {
  std::cout << "\nIt writes:\n";
  std::istringstream lines(printable(bytes));
  for (std::string line; std::getline(lines, line);) std::cout << "  | " << line << '\n';
  std::cout << std::flush;
}

}  // namespace example
