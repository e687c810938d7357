#pragma once

#include <zerocore/comm/mpi_comm.hpp>
#include <zerocore/zerocore.hpp>
