#include "everything.hpp"

const void* address_in_second_file() { return &zerocore::AdamW::moments; }
