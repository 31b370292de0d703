"""A worker's process."""

from ds4jax.worker.parent_death import attach

if __name__ == "__main__":
    descriptors = attach()

    from ds4jax import console

    with console.logging_waits():
        console.imported("ds4jax.worker.serving").Worker(*descriptors).run()
