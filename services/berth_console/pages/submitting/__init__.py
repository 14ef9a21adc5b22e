"""Submitting a job: by a form, a manifest, or a copy of an earlier one."""
