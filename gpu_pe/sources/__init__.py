"""Distance sources: how a matrix is stored or computed, and how its rows reach a backend."""
