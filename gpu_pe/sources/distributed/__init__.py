"""A matrix whose rows are sharded over the workers of a Dask cluster."""
