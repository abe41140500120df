"""Calibration, the cost model and the planner."""
