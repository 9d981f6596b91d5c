"""The cycle model: an event simulation of instructions, bursts and DRAM lines."""
