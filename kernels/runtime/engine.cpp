// The engine and the checkpoint code, compiled once. See linkage.hpp.
#include <zerocore/calls/create_engine.hpp>
#include <zerocore/checkpoint/definitions.hpp>
