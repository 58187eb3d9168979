"""Puts upslope.standalone inside diffusers' modules, for upslope.accelerate."""
