"""Line coverage from Verilator, and the functional bins of the test plan."""
