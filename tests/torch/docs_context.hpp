// What the snippets of the README and docs/libtorch.md take for granted.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>
#include <zerocore/checkpoint.hpp>
#include <zerocore/cuda.cuh>
#include <zerocore/mpi.hpp>
#include <zerocore/torch.hpp>

namespace zc = zerocore;

struct BlockImpl : torch::nn::Module {
  explicit BlockImpl(std::int64_t width);
  torch::Tensor forward(const torch::Tensor&);
  torch::Tensor loss(const torch::Tensor& batch);
};

struct Context : torch::nn::Module {
  Context();

  std::shared_ptr<BlockImpl> net;
  zc::TorchModel& model;
  zc::ShardedOptimizer<zc::TorchModel>& opt;
  zc::ShardedOptimizer<zc::TorchModel>::Options options;
  std::vector<torch::Tensor> batches;
  std::vector<std::shared_ptr<zc::TorchBlock<BlockImpl>>> blocks;
  std::string name, folder;
  std::int64_t width;
};
