"""From a conversation to a reply in parts: what the server and the terminal chat both stand on."""
