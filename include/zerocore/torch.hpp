// Makes a torch::nn::Module a Model, and a process group a Communicator. This header needs LibTorch.
#pragma once

#include <zerocore/torch/torch_block.hpp>
#include <zerocore/torch/torch_comm.hpp>
#include <zerocore/torch/torch_model.hpp>
#include <zerocore/zerocore.hpp>
