"""Shares a GPU between pods: a reservation pod holds the device, and its sharers are told which it is."""
