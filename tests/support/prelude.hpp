// What most of the tests' files parse. It is precompiled.
#pragma once

#include <map>
#include <nlohmann/json.hpp>
#include <random>
#include <set>

#include <zerocore/checkpoint.hpp>
#include <zerocore/runtime.hpp>
