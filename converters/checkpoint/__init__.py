"""The checkpoint folder: a manifest, Orbax checkpoints of the dense weights, and an expert store."""
