// Verilator's signed helpers, written as shifts that a compiler turns into one instruction.
//
// The array and the epilogue extend thousands of signs a cycle, and Verilator's own masks and
// negations take several instructions each. The results are the same. The build puts this file ahead
// of the model's code.

#pragma once

#include "verilated.h"

#define VL_EXTENDS_II(to_bits, bits, x) IData(int32_t(IData(x) << (32 - (bits))) >> (32 - (bits)))
#define VL_EXTENDS_QQ(to_bits, bits, x) QData(int64_t(QData(x) << (64 - (bits))) >> (64 - (bits)))
#define VL_EXTENDS_QI VL_EXTENDS_QQ
#define VL_MULS_III(bits, a, b) (VL_EXTENDS_II(32, bits, a) * VL_EXTENDS_II(32, bits, b))
#define VL_MULS_QQQ(bits, a, b) (VL_EXTENDS_QQ(64, bits, a) * VL_EXTENDS_QQ(64, bits, b))
