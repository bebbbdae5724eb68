"""Ranking layouts on paper: with no weights, no process group and no GPU."""
