"""Finding, installing and running the EDA tools, and the cache of what they make."""
