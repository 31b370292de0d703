"""The checks that `ds4jax doctor` makes of a machine and of a model."""
