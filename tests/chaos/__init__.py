"""Mixed traffic under random kills, cancels, disconnects and reloads."""
