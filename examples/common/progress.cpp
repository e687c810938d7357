#include "common/progress.hpp"

#include <array>
#include <cstdlib>
#include <iomanip>
#include <iostream>
#include <sstream>

#include "common/text.hpp"

namespace example {
namespace {

using namespace std::chrono_literals;

constexpr std::int64_t rows = 20;

std::string columns(const std::array<std::string, 6>& cells) {
  std::ostringstream out;
  for (const std::string& cell : cells) out << ' ' << std::setw(9) << cell;
  return out.str();
}

double seconds_since(std::chrono::steady_clock::time_point then) {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - then).count();
}

}  // namespace

Progress::Progress(std::int64_t last_step)
    : last_step_(last_step),
      steps_per_row_((last_step + rows - 1) / rows),
      terminal_(std::getenv("ZEROCORE_TERMINAL") != nullptr) {
  std::cout << '\n' << columns({"step", "loss", "scale", "norm", "tokens/s", "time left"}) << std::endl;
}

void Progress::record(const StepRecord& step) {
  ++steps_done_;
  ++row_.steps;
  row_.tokens += step.tokens;
  row_.loss += step.loss;
  if (step.applied) {
    row_.grad_norm += step.grad_norm;
  } else {
    ++row_.skipped;
  }

  // Rows are counted from the end, so that the final loss is the mean of a full one. A log that a long run leaves
  // in a pipe still gets a row every minute.
  if ((last_step_ - step.step) % steps_per_row_ == 0 || Clock::now() - row_.start > 1min) {
    draw(describe(step));
    overwrite_ = false;
    loss_ = row_.loss / static_cast<double>(row_.steps);
    row_ = {};
  } else if (terminal_ && Clock::now() - drawn_ > 100ms) {
    draw(describe(step));
    overwrite_ = true;
  }
}

double Progress::seconds() const { return seconds_since(start_); }

std::string Progress::describe(const StepRecord& latest) const {
  const std::int64_t applied = row_.steps - row_.skipped;
  const double seconds_per_step = seconds() / static_cast<double>(steps_done_);
  const double tokens_per_second = static_cast<double>(row_.tokens) / seconds_since(row_.start);
  std::string line =
      columns({std::to_string(latest.step) + "/" + std::to_string(last_step_),
               with_decimals(row_.loss / static_cast<double>(row_.steps), 3), with_decimals(latest.loss_scale, 0),
               applied > 0 ? with_decimals(row_.grad_norm / static_cast<double>(applied), 2) : "-",
               with_commas(static_cast<std::int64_t>(tokens_per_second)),
               as_duration(seconds_per_step * static_cast<double>(last_step_ - latest.step))});
  if (row_.skipped > 0) line += "   " + std::to_string(row_.skipped) + " skipped";
  return line;
}

void Progress::draw(const std::string& line) {
  // A row ends in a newline even when it will be redrawn: mpiexec may hold back part of a line, and an error has to
  // start on its own. Wrapping is off meanwhile, so that on a narrow terminal the row is still one line up.
  constexpr auto up_and_erase = "\033[A\033[K", wrap_off = "\033[?7l", wrap_on = "\033[?7h";
  std::cout << (overwrite_ ? up_and_erase : "") << (terminal_ ? wrap_off + line + wrap_on : line) << std::endl;
  drawn_ = Clock::now();
}

}  // namespace example
