"""Fetch, load, compute and store, with their buffers and queues."""
