"""Objectives, and where their parameters may go."""
