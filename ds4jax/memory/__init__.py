"""The machine, the plan, and a sequence's state with its pages."""
