"""Workers, schedules and the run folder: a federation on any backend."""
