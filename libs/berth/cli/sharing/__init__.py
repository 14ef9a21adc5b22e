"""Commands for pools, quotas and shares."""
