"""Facts that hardware and software share. Needs only numpy and the standard library."""
