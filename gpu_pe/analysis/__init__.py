"""Statistics and diagnosis built on the geometry."""
