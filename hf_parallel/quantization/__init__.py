"""Quantized linear layers, held in a form that every axis can shard."""
