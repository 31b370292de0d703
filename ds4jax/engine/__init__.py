"""The memory plan, the jitted steps, conversation state and sampling."""
