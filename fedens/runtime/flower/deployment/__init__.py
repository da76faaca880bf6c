"""A federation of real sites: one Flower SuperNode for each client, which keeps its own rows.

Preparing:   split, keys, compose
The server:  superlink → server_app → backend, vetting, ahead
A site:      supernode → client_app → node → policy, disk; stock for Flower's own strategies
Both:        wire, tasks
"""
