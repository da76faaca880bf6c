"""The control theory of learning. Nothing here knows of federation."""
