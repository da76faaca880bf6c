"""The server's side: who the clients are, the calls to them, and the scores of a model."""
