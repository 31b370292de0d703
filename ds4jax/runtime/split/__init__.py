"""A model split by layers over several devices, each of which is a pipeline stage."""
