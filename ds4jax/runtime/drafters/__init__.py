"""Speculative decoding: a drafter guesses the next tokens, and one step checks them all."""
