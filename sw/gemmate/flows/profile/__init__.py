"""Pictures of a run on the RTL: a Perfetto trace, and a page."""
