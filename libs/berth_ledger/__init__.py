"""The SQL database that is the scheduler's only durable truth."""
