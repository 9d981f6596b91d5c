"""Random programs, faults and races on the exported Verilog, in a C++ rig with a hostile memory."""
