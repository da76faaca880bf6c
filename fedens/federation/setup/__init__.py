"""From a file and overrides to a checked job."""
