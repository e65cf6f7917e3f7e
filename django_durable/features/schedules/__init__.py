"""Schedules, which start runs on a cron expression or at an interval."""
