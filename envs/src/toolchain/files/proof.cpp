#include <iostream>
#include <thread>

int main() {
  int answer = 0;
  std::thread([&answer] { answer = 42; }).join();
  std::cout << answer << '\n';
}
