"""Columns of dates, times and durations."""
