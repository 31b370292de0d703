from ds4jax.cli import main

main()
