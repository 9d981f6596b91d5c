"""Single faults in the Amaranth source, and a count of those that the tests catch."""
