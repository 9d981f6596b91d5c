"""One module of cocotb tests for each bench. They run inside the simulator."""
