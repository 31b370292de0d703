"""Granite MoE."""
