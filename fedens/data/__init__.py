"""Sources, partitions and scaling: from files to each client's encoded rows."""
