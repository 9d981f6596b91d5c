"""Programs and jobs in a DRAM that many share: a board's, or the simulator's."""
