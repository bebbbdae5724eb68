"""Accelerate under a plugin: what the Trainer and a hand-written loop both stand on."""
