"""The `verilator` device: the exported Verilog, compiled with a C++ harness."""
