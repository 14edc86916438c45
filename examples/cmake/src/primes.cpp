#include "primes.h"

std::vector<std::size_t> primes_below(std::size_t limit) {
  std::vector<bool> composite(limit);
  std::vector<std::size_t> primes;
  for (std::size_t number = 2; number < limit; ++number) {
    if (composite[number]) {
      continue;
    }
    primes.push_back(number);
    for (std::size_t multiple = 2 * number; multiple < limit; multiple += number) {
      composite[multiple] = true;
    }
  }
  return primes;
}
