"""Turns job files into templates. `manifest` reads a file, `pod` a Pod, `batch_job` a Job, `residents` others' pods."""
