#pragma once

// DiskPlacement. It needs Linux, and no other library.

#include <zerocore/placement/disk_placement.hpp>
#include <zerocore/zerocore.hpp>
