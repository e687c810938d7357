#include "common/step_log.hpp"

#include <cerrno>
#include <nlohmann/json.hpp>
#include <string>
#include <system_error>
#include <utility>

namespace example {
namespace {

/// A run that was killed has logged steps after its last checkpoint, which it will take again.
void cut_after(const std::filesystem::path& path, std::int64_t step) {
  std::uintmax_t kept = 0;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line) && !file.eof(); kept += line.size() + 1) {
    const auto record = nlohmann::json::parse(line, nullptr, false);
    if (!record.contains("step") || record["step"] > step) break;
  }
  std::filesystem::resize_file(path, kept);
}

}  // namespace

StepLog::StepLog(std::filesystem::path path, std::int64_t steps_done) : path_(std::move(path)) {
  const bool continued = steps_done > 0 && std::filesystem::is_regular_file(path_);
  if (continued) cut_after(path_, steps_done);
  file_.open(path_, continued ? std::ios::app : std::ios::trunc);
  check();
}

void StepLog::write(const StepRecord& record) {
  const nlohmann::json line{{"step", record.step},           {"loss", record.loss},
                            {"grad_norm", record.grad_norm}, {"loss_scale", record.loss_scale},
                            {"applied", record.applied},     {"learning_rate", record.learning_rate}};
  file_ << line << std::endl;
  check();
}

void StepLog::check() const {
  if (!file_) throw std::system_error(errno, std::generic_category(), "cannot write the log '" + path_.string() + "'");
}

}  // namespace example
