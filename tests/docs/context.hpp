// What the manual's snippets take for granted.
#pragma once

#include <cstdint>
#include <cstring>
#include <iostream>
#include <span>
#include <string>
#include <vector>
#include <zerocore/checkpoint.hpp>
#include <zerocore/cuda.cuh>
#include <zerocore/mpi.hpp>
#include <zerocore/muon.hpp>
#include <zerocore/testing.hpp>
#include <zerocore/trace.hpp>

#include "policies/bf16_moments.hpp"
#include "policies/headroom_scale.hpp"

namespace zc = zerocore;

struct Net {
  zc::ParamId final_norm;

  void describe(zc::Manifest&);
  void initialize(zc::ParamId, std::int64_t, std::span<float>);
};

struct Context {
  using T = zc::bf16;

  struct Layer {
    zc::UnitId unit;
    zc::ParamId weight;
    const T* weights;
  };

  Net net;
  zc::ShardedOptimizer<Net>&opt, &actor, &critic;
  zc::ShardedOptimizer<Net>::Options options;
  zc::Manifest manifest;
  zc::ParamId param;
  std::vector<zc::UnitId> units;
  std::vector<Layer> layers, reversed_layers;
  std::int64_t steps, clean_steps;
  int local_rank;
  cudaStream_t stream;
  MPI_Comm data_parallel, model_parallel;

  Layer& node(zc::UnitId);
  void train(std::int64_t step);
  void evaluate();
  void forward_and_backward(const float* loss_scale);
  void upload_batch(std::int64_t step);
  double schedule(std::int64_t step);
  void forward(Layer&, const zc::Weights&);
  void start_backward(float);
  void backward(std::span<const T>, std::span<T>);
};
