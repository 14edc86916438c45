#include "primes.h"

#include <cstdlib>
#include <iostream>

namespace {

bool check(bool holds, const char *claim) {
  std::cout << (holds ? "ok: " : "FAILED: ") << claim << '\n';
  return holds;
}

} // namespace

int main() {
  const std::vector<std::size_t> first{2, 3, 5, 7, 11};
  bool passed = check(primes_below(2).empty(), "there are none below 2");
  passed &= check(primes_below(13) == first, "the limit itself is left out");
  passed &= check(primes_below(10'000).size() == 1229, "there are 1229 below 10,000");
  return passed ? EXIT_SUCCESS : EXIT_FAILURE;
}
