#pragma once

// NcclComm. It needs NCCL and the CUDA runtime, but not nvcc.

#include <zerocore/comm/nccl_comm.hpp>
#include <zerocore/zerocore.hpp>
