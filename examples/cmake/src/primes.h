#pragma once

#include <cstddef>
#include <vector>

// The primes below `limit`, in ascending order.
std::vector<std::size_t> primes_below(std::size_t limit);
