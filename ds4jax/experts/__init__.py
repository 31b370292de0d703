"""Where each routed expert lives (the device's pool, RAM or disk), and how it moves."""
