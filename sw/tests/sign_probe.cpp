// Compares sign_extension.h with Verilator's own helpers. Prints the cases, and those that differ.

#include <cstdio>
#include <random>
#include <vector>

#include "sign_extension.h"

int main() {
  std::mt19937_64 random;
  long compared = 0, different = 0;
  const auto compare = [&](QData ours, QData theirs) { ++compared, different += ours != theirs; };
// A name in brackets is the function, and not the macro.
#define COMPARE(name, ...) compare(name(__VA_ARGS__), (name)(__VA_ARGS__))
  for (int bits = 1; bits <= 64; ++bits) {
    const QData sign = 1ULL << (bits - 1), ones = 2 * sign - 1;
    std::vector<QData> values{0, 1, sign - 1, sign, ones};
    while (values.size() < 10) values.push_back(random() & ones);
    for (const QData a : values) {
      COMPARE(VL_EXTENDS_QQ, 64, bits, a);
      for (const QData b : values) COMPARE(VL_MULS_QQQ, bits, a, b);
      if (bits > 32) continue;
      COMPARE(VL_EXTENDS_II, 32, bits, a);
      COMPARE(VL_EXTENDS_QI, 64, bits, a);
      for (const QData b : values) COMPARE(VL_MULS_III, bits, a, b);
    }
  }
  std::printf("%ld %ld", compared, different);
}
