"""Forecasts of when waiting jobs start. Any copy of Submit makes them, and only when a user asks."""
