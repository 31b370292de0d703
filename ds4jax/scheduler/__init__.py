"""Many sequences at once, from one model: the queue, slots, grammars and the prefix cache."""
