#pragma once

#include <zerocore/checkpoint.hpp>
#include <zerocore/disk.hpp>
#include <zerocore/mpi.hpp>
#include <zerocore/muon.hpp>
#include <zerocore/testing.hpp>
#include <zerocore/trace.hpp>
#include <zerocore/zerocore.hpp>

const void* address_in_second_file();
