"""The engine in a process of its own, the *worker*, which the *front* replaces when it fails."""
