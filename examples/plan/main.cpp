#include <cxxopts.hpp>
#include <iostream>

#include "planner.hpp"

int main(int argc, char** argv) {
  try {
    cxxopts::Options options("plan");
    for (const auto& [flag, usual] : planner::defaults())
      options.add_options()(flag, "", cxxopts::value<std::string>());
    const auto parsed = options.allow_unrecognised_options().parse(argc, argv);
    if (!parsed.unmatched().empty())
      throw std::invalid_argument("'" + parsed.unmatched().front() + "' is not a flag; see examples/run plan --help");
    planner::Flags flags;
    for (const cxxopts::KeyValue& given : parsed.arguments()) flags[given.key()] = given.value();
    planner::answer(flags, std::cout);
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
