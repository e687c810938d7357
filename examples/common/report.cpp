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

void print_sharding(const zerocore::OptimizerBase& optimizer, zerocore::Config config) {
  constexpr std::array sharded{"nothing", "optimizer state", "optimizer state and gradients",
                               "optimizer state, gradients and weights"};
  print_fact("Ranks", std::to_string(optimizer.ranks()) + ", at stage " + std::to_string(config.stage) + ": sharding " +
                          sharded.at(static_cast<std::size_t>(config.stage)));
  config.stage = 0;
  const zerocore::Plan unsharded = zerocore::plan(optimizer.manifest(), optimizer.ranks(), config);
  print_fact("Memory", as_size(optimizer.memory().state_bytes()) + " per rank, against " +
                           as_size(unsharded.state_bytes()) + " unsharded");
}

void print_sample(const std::string& bytes) {
  std::cout << "\nIt writes:\n";
  std::istringstream lines(printable(bytes));
  for (std::string line; std::getline(lines, line);) std::cout << "  | " << line << '\n';
  std::cout << std::flush;
}

}  // namespace example
