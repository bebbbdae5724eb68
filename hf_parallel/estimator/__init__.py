"""Estimating each layout's memory and step time on paper: with no weights, no process group and no GPU."""
