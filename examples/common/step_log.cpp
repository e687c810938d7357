#include "common/step_log.hpp"

#include <cerrno>
#include <nlohmann/json.hpp>
#include <system_error>
#include <utility>

namespace example {

StepLog::StepLog(std::filesystem::path path) : path_(std::move(path)), file_(path_) { check(); }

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
