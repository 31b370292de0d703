"""A worker's process."""

from ds4jax.worker.parent_death import attach

if __name__ == "__main__":
    descriptors = attach()

    from ds4jax.worker.serving import Worker

    Worker(*descriptors).run()
