#include "everything.hpp"

int main() { return address_in_second_file() == &zerocore::AdamW::moments ? 0 : 1; }
