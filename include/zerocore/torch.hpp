// Makes a torch::nn::Module a Model. This header needs LibTorch.
#pragma once

#include <zerocore/torch/torch_block.hpp>
#include <zerocore/torch/torch_model.hpp>
#include <zerocore/zerocore.hpp>
