"""For the processes of a split: without it, gloo would listen at the address that the machine's name has."""

import functools
import sys

if {"ds4jax.worker", "tests.runtime.split.process"} & {*sys.orig_argv}:
    from jaxlib import _jax

    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
