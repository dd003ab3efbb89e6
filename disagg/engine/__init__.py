"""The workers. A process runs each rank; rank 0 schedules, and every rank carries out its steps."""
