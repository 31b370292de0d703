"""Speculative decoding: several guessed tokens are checked in one step."""
