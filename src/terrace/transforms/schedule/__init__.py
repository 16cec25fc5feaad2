"""Schedules as data: register tiles, cache blocks and tasks, from a model of the target."""
