"""Choosing the bandwidth: a pilot fit, the efficient width, and any narrower one."""
