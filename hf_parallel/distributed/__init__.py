"""Ranks, their groups, collectives, and which block of a tensor each rank holds."""
