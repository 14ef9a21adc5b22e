"""Jobs that wait for others, or for their owner to release them. docs/design/job-states.md has the rules."""
