"""Models in memory: loading, types, operator geometry and rewrites."""
