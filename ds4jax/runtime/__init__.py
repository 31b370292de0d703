"""Running a model: compiled steps, the decode loop, the sampler and drafters."""
