"""Many answers at once, from one model: queueing, prefill in turns, and decode in one batch."""
