"""The clients' side: their rows and state, and the calls that they answer."""
